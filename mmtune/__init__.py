"""An autotuner for matmul on Tenstorrent's TTNN. Nothing is imported until it is used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmtune import mock
    from mmtune.layers.einsum import einsum
    from mmtune.layers.scaled import scaled_matmul
    from mmtune.runtime.advice import Advice
    from mmtune.runtime.api import advise, explain, invalidate, linear, matmul, place, redistribute
    from mmtune.runtime.decision import Decision
    from mmtune.runtime.patch import patched
    from mmtune.runtime.selected import select

__version__ = "0.1.0"
__all__ = [
    "Advice",
    "Decision",
    "advise",
    "einsum",
    "explain",
    "invalidate",
    "linear",
    "matmul",
    "mock",
    "patched",
    "place",
    "redistribute",
    "scaled_matmul",
    "select",
]
_NEEDING_TTNN = {
    **dict.fromkeys(("matmul", "linear", "explain", "advise", "place", "invalidate", "redistribute"), "runtime.api"),
    "patched": "runtime.patch",
    "einsum": "layers.einsum",
    "scaled_matmul": "layers.scaled",
}
_HOMES = _NEEDING_TTNN | {"Decision": "runtime.decision", "Advice": "runtime.advice", "select": "runtime.selected"}


def __getattr__(name: str) -> Any:
    if name == "mock":
        return importlib.import_module("mmtune.mock")
    if name not in _HOMES:
        raise AttributeError(f"module 'mmtune' has no attribute {name!r}")
    if name in _NEEDING_TTNN:
        importlib.import_module("mmtune.ops.chip").require_ttnn()
    globals()[name] = getattr(importlib.import_module(f"mmtune.{_HOMES[name]}"), name)
    return globals()[name]
