"""An autotuner for matmul on Tenstorrent's TTNN. Nothing is imported until it is used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmtune import mock as mock
    from mmtune.runtime.api import explain as explain
    from mmtune.runtime.api import linear as linear
    from mmtune.runtime.api import matmul as matmul
    from mmtune.runtime.decision import Decision as Decision

__version__ = "0.1.0"
_NEEDING_TTNN = {"matmul": "runtime.api", "linear": "runtime.api", "explain": "runtime.api"}
_HOMES = _NEEDING_TTNN | {"Decision": "runtime.decision"}
__all__ = [*_HOMES, "mock"]  # noqa: PLE0604


def __getattr__(name: str) -> Any:
    if name == "mock":
        return importlib.import_module("mmtune.mock")
    if name not in _HOMES:
        raise AttributeError(f"module 'mmtune' has no attribute {name!r}")
    if name in _NEEDING_TTNN:
        importlib.import_module("mmtune.ops.chip").require_ttnn()
    globals()[name] = getattr(importlib.import_module(f"mmtune.{_HOMES[name]}"), name)
    return globals()[name]
