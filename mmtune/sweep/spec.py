"""Sweep specs: TOML files that list problems, span them by ranges, draw them at random or name a model."""

import dataclasses
import itertools
import math
import random
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from types import GenericAlias
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from mmtune import ops, shipped
from mmtune.errors import InputError, first_line, unknown
from mmtune.files import MIB, check_size
from mmtune.ops import Op

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
MAX_BYTES = 64 * MIB
MAX_PROBLEMS = 100_000
_EXAMPLES = {"problems": "[[problems]]", "shapes": "shapes = [[32, 64, 64]]", "core_grid": 'core_grid = "8x4"'}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _File(_Strict):
    format: int = FORMAT
    op: str = "matmul"
    seed: int = 0
    defaults: dict[str, Any] = {}
    problems: list[dict[str, Any]] = []


class _Range(_Strict):
    start: int = Field(alias="from", gt=0)
    to: int = Field(gt=0, le=2**40)
    step: int = Field(1, gt=0)
    times: int | None = Field(None, gt=1)


class _Controls(BaseModel):
    """The keys of a block that are not fields of a problem."""

    model_config = ConfigDict(strict=True)
    shapes: list[list[int]] = [[]]
    draws: int | None = Field(None, gt=0)
    model: str | list[str] = []
    calls: int = 1


@dataclasses.dataclass(frozen=True)
class Spec:
    op: Op[Any]
    problems: list[Any]
    seed: int


def load(path: Path) -> Spec:
    """Read a spec from a file, or a shipped one by its name."""
    path = shipped.spec_path(path)
    if not path.is_file():
        raise InputError(f"there is no spec at {path}; give a TOML file, or one of: {', '.join(shipped.specs())}")
    check_size(path, MAX_BYTES, "a spec")
    try:
        raw = path.read_bytes()
        document = tomllib.loads(raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
        return _spec(_validated(_File, document))
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise InputError(f"{path} is not valid TOML ({error}); mend it, and save it as UTF-8") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except RecursionError:
        raise InputError(f"{path} nests lists or tables too deeply; a spec needs only a few levels") from None
    except (ValueError, OverflowError) as error:  # Python refuses to convert a number with thousands of digits.
        raise InputError(f"{path} has a value that can't be read ({first_line(error)}); correct it") from None


def _validated(model: Any, values: dict[str, Any]) -> Any:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        if first["type"] == "extra_forbidden":
            raise unknown("key", first["loc"][0], (f.alias or name for name, f in model.model_fields.items())) from None
        key = str(first["loc"][0])
        raise InputError(f"{key}: {first['msg'].lower()}{_cure(key)}") from None


def _cure(key: str) -> str:
    return f"; write it as in {_EXAMPLES[key]}" if key in _EXAMPLES else ""


def _spec(file: _File) -> Spec:
    if file.format > FORMAT:
        raise InputError(f"it has format {file.format}, and this mmtune reads {FORMAT}; upgrade mmtune")
    if not file.problems:
        raise InputError("it has no problems; add a [[problems]] block")
    op = ops.get(file.op)
    problems: dict[Any, None] = {}
    for number, block in enumerate(file.problems, 1):
        try:
            for fields in _expand(op, file.defaults | block, random.Random(f"{file.seed}/{number}")):
                problems[op.problem_type(**fields)] = None
                _check_count(len(problems))
        except InputError as error:
            raise InputError(f"[[problems]] block {number}: {error}") from None
    return Spec(op, list(problems), file.seed)


def _check_count(count: int) -> None:
    if count > MAX_PROBLEMS:
        raise InputError(f"it expands to {count:,} problems or more, past the limit of {MAX_PROBLEMS:,}; use `draws`")


def _expand(op: Op[Any], block: dict[str, Any], rng: random.Random) -> Iterator[dict[str, Any]]:
    types, fields = get_type_hints(op.problem_type), dataclasses.fields(op.problem_type)
    for key in block.keys() - {*types, *op.preset_options, *_Controls.model_fields}:
        if f"a_{key}" in types:
            raise InputError(f"unknown key {key!r}; each tensor has its own: a_{key}, b_{key} and out_{key}")
        raise unknown("key", key, (*types, *op.preset_options, *_Controls.model_fields))
    controls = _validated(_Controls, block)
    required = [field.name for field in fields if field.default is dataclasses.MISSING]
    if "shapes" in block and any(len(shape) != len(required) for shape in controls.shapes):
        raise InputError(f"each of `shapes` must be [{', '.join(required)}]")
    given = {key: value for key, value in block.items() if key not in _Controls.model_fields}
    copies = {key: value["same_as"] for key, value in given.items() if isinstance(value, dict) and "same_as" in value}
    axes = {key: _values(op, key, value) for key, value in given.items() if key not in copies}
    axes |= {"shapes": controls.shapes, "model": _values(op, "model", controls.model or [None])}
    _check_count(controls.draws or math.prod(map(len, axes.values())))
    if controls.draws:
        choices: Any = ([_draw(values, rng) for values in axes.values()] for _ in range(controls.draws))
    else:
        choices = itertools.product(*axes.values())
    for choice in choices:
        values = dict(zip(axes, choice, strict=True))
        model, shape = values.pop("model"), dict(zip(required, values.pop("shapes"), strict=False))
        options = {key: values.pop(key) for key in op.preset_options if key in values}
        if options and not model:
            raise InputError(f"{next(iter(options))} is for a model preset; add `model`, or remove it")
        for found in op.presets(model, options) if model else [{}]:
            problem = found | values | shape
            for key, source in copies.items():
                if not isinstance(source, str) or source not in problem:
                    raise unknown("same_as", source, problem)
                problem[key] = problem[source]
            if missing := [name for name in required if name not in problem]:
                raise InputError(f"{missing[0]} is missing; give it, `shapes` or `model`")
            yield problem


def _values(op: Op[Any], key: str, value: Any) -> Sequence[Any]:
    if isinstance(value, dict):
        span = _validated(_Range, value)
        powers = (span.start * (span.times or 1) ** n for n in range(41))
        values = [v for v in powers if v <= span.to] if span.times else range(span.start, span.to + 1, span.step)
    else:
        values = value if isinstance(value, list) else [value]
    if not values:
        raise InputError(f"{key} has no values; give it at least one")
    check_field(op, key, list(values[:MAX_PROBLEMS]))
    return values


@cache
def _adapter(op: Op[Any], key: str) -> TypeAdapter[Any]:
    values: Any = GenericAlias(list, get_type_hints(op.problem_type).get(key, Any))
    return TypeAdapter(values)


def check_field(op: Op[Any], key: str, values: list[Any]) -> None:
    """Raises InputError unless the values have the type of the problem's field."""
    try:
        _adapter(op, key).validate_python(values, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{key} is {first['input']!r}: {first['msg'].lower()}{_cure(key)}") from None


def _draw(values: Sequence[Any], rng: random.Random) -> Any:
    """From a range, small sizes are as likely as large ones: the draw is uniform in the logarithm."""
    if not isinstance(values, range):
        return rng.choice(values)
    size = math.exp(rng.uniform(math.log(values[0]), math.log(values[-1] + values.step)))
    return values[max(0, min(len(values) - 1, int((size - values[0]) // values.step)))]
