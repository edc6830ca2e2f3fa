"""`mmtune run` puts this folder on PYTHONPATH. It patches ttnn as soon as the program has imported it.

Importing ttnn any earlier would come before the variables that a program sets for it.
"""

import atexit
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

    context = patched()
    context.__enter__()
    atexit.register(context.__exit__, None, None, None)


sys.meta_path.insert(0, _AfterTtnn())
_others = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
if (_hidden := machinery.PathFinder.find_spec("sitecustomize", _others)) and _hidden.loader:
    _hidden.loader.exec_module(util.module_from_spec(_hidden))  # the system's own, which this one hides
