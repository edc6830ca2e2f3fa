"""The errors that mmtune raises on purpose."""

import decimal
import difflib
import math
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message is one line that names the cause and the cure."""


class ShapeError(RuntimeError):
    """Shapes that cannot be multiplied. A RuntimeError, as in torch."""


class LabelError(ShapeError, InputError):
    """A mesh tensor's label is contradicted by its rank or by the shapes."""


class NoConfigError(RuntimeError):
    """No candidate passes the rules, which in practice means that L1 is full."""


class AccuracyError(NoConfigError):
    """Some candidates are valid, but none is within the error that is allowed."""

    def __init__(self, message: str, best_error: float = math.inf) -> None:
        super().__init__(message)
        self.best_error = best_error

    @classmethod
    def for_problem(cls, problem: object, best_error: float) -> "AccuracyError":
        """Name the best error rounded up, so that passing it as `max_error` works."""
        shown = decimal.Context(prec=2, rounding=decimal.ROUND_UP).create_decimal(best_error)
        return cls(
            f"no config for {problem} is accurate enough: the best modelled error that is possible is {shown:f}; "
            "allow that as max_error, or use more precise dtypes or compute settings",
            best_error,
        )


class CardLostError(RuntimeError):
    """The device did not open, or did not come back after a reset."""


class HostFaultError(InputError):
    """The host ran out of something or lacks a tool. That is no verdict on the config that was being tried."""


class FallbackError(RuntimeError):
    """A fallback under MMTUNE_STRICT=1."""


class FallbackWarning(UserWarning):
    """mmtune ran something other than its pick."""


def unknown(what: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the near match if there is one."""
    names = {each.lower(): each for each in known}
    near = difflib.get_close_matches(str(name).lower(), names, n=1)
    cure = f"did you mean {names[near[0]]!r}?" if near else f"use one of: {', '.join(names.values())}"
    return InputError(f"unknown {what} {name!r}; {cure}")


def first_line(error: BaseException) -> str:
    """An error in one line. ttnn's messages put the cause between a source location and a backtrace."""
    text = str(error).split("backtrace:")[0].split("info:")[-1]
    return " ".join(text.split())[:300] or type(error).__name__
