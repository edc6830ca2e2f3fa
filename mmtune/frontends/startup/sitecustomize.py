"""`mmtune run` puts this folder on PYTHONPATH. It patches ttnn as soon as the program has imported it.

Importing ttnn any earlier would come before the variables that a program sets for it.
"""

import atexit
import json
import os
import sys
from importlib import machinery, util
from pathlib import Path
from typing import Any


class _AfterTtnn:
    def find_spec(self, name: str, *_: Any) -> Any:
        if name != "ttnn":
            return None
        sys.meta_path.remove(self)
        spec: Any = util.find_spec(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                _patch()

            spec.loader.exec_module = execute_and_patch
        return spec


def _patch() -> None:
    from mmtune.frontends.patch import patched

    context = patched(override=bool(os.environ.get("MMTUNE_RUN_OVERRIDE")))
    summary = context.__enter__()
    atexit.register(context.__exit__, None, None, None)
    if path := os.environ.get("MMTUNE_RUN_JSON"):
        atexit.register(_save, summary, Path(path))


def _save(summary: Any, path: Path) -> None:
    """Write the summary, unless it is empty, as that of a process which only loads data is."""
    from mmtune.files import write_atomically

    report = summary.to_json()
    if report["sites"]:
        write_atomically(path, json.dumps(report, indent=1) + "\n")


sys.meta_path.insert(0, _AfterTtnn())
_others = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
if (_hidden := machinery.PathFinder.find_spec("sitecustomize", _others)) and _hidden.loader:
    _hidden.loader.exec_module(util.module_from_spec(_hidden))  # the system's own, which this one hides
