"""The `mmtune` command. Exit codes: 0 success, 1 a gate failed, 2 bad input."""

import sys
import warnings

import typer

from mmtune import __version__, shipped
from mmtune.cli import advise, boards, card_check, explain, learn, sweep, upkeep
from mmtune.cli.common import say
from mmtune.errors import CardLostError, FallbackError, InputError, NoConfigError

app = typer.Typer(
    help="An autotuner for matmul on Tenstorrent's TTNN.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_NEGATIVE_NUMBERS = {"ignore_unknown_options": True}
app.command(context_settings=_NEGATIVE_NUMBERS)(explain.explain)
app.command()(sweep.sweep)
app.command("import")(sweep.import_)
for _command in (
    learn.train,
    learn.evaluate,
    learn.export,
    learn.predict,
    sweep.verify,
    sweep.audit,
    advise.advise,
    upkeep.doctor,
    card_check.card_check,
    upkeep.retrain,
):
    app.command()(_command)
for _wrapper in (boards.mock, advise.run):
    app.command(context_settings={"allow_interspersed_args": False})(_wrapper)


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: say(str(message))
    arguments = sys.argv[1:]
    if arguments == ["--version"]:
        print(f"mmtune {__version__}")
        sys.exit(0)
    if arguments[:1] == ["sweep"] and "--ray" in arguments:  # typer has no options whose value may be left out
        after = arguments.index("--ray") + 1
        if after == len(arguments) or not _is_ray_address(arguments[after]):
            arguments.insert(after, "local")
    try:
        if arguments[:1] not in (["run"], ["mock"]):  # Their arguments are another program's.
            for argument in arguments:
                argument.encode()  # A name that isn't UTF-8 fails here, before any work is done.
        sys.exit(int(app(arguments, prog_name="mmtune", standalone_mode=False) or 0))
    except (InputError, NoConfigError, FallbackError) as error:
        _fail(str(error), 2)
    except OSError as error:
        cure = "free some space, then run the same command again" if error.errno == 28 else "check the path"
        _fail(f"{error.filename or 'error'}: {error.strerror or error}; {cure}", 2)
    except UnicodeEncodeError as error:
        _fail(f"{error.object[:200]!a} is not valid {error.encoding.upper()}; rename it", 2)
    except CardLostError as error:
        _fail(str(error), 1)
    except (KeyboardInterrupt, typer.Abort):
        _fail("interrupted", 130)
    except Exception as error:
        if not hasattr(error, "format_message"):  # a usage error, whose class typer does not export
            raise
        if len(sys.argv) == 1:
            print(error.format_message())
            sys.exit(2)
        command = getattr(getattr(error, "ctx", None), "command_path", "mmtune")
        _fail(f"{error.format_message().rstrip('.')}; see `{command} --help`", 2)


def _is_ray_address(word: str) -> bool:
    """Tell whether the word after --ray is its value, and not the next option or the spec."""
    return not (word.startswith("-") or word.endswith(".toml") or word in shipped.specs())


def _fail(message: str, code: int) -> None:
    say(f"mmtune: {' '.join(message.splitlines())}")
    sys.exit(code)
