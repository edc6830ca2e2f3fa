"""The artifact: one zip file with a JSON manifest and plain arrays. Reading one never runs code."""

import hashlib
import io
import json
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmtune import ops
from mmtune.errors import InputError
from mmtune.files import check_size, write_atomically
from mmtune.ops import Chip, Config
from mmtune.ops.base import to_json
from mmtune.ops.table import Array
from mmtune.selector.trees import Trees

FORMAT = 1
MODEL_FILE = "model.mmtune"
"""In the folder that `train` writes."""
MAX_FILE_BYTES = 256 << 20
MAX_UNPACKED_BYTES = 2**30
_ARRAY_FIELDS = ("trees", "coverage", "shapes")


@dataclass(frozen=True, eq=False)
class Artifact:
    op: str
    constants: dict[str, dict[str, float]]
    """The cost model's constants, for each chip that the artifact serves."""
    features: list[str] = field(default_factory=list)
    fingerprint: str = ""
    """The build that it was made for."""
    provenance: dict[str, Any] = field(default_factory=dict)
    held_out: dict[str, Any] = field(default_factory=dict)
    overheads: dict[str, list[float]] = field(default_factory=dict)
    """For each source of host timings: its dispatch floor and the time that it adds, in ns."""
    winners: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Swept winners, by `entry_key`."""
    denied: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """Configs that hung or were wrong, by `entry_key`."""
    trees: Trees = field(default_factory=Trees)
    coverage: dict[str, Array] = field(default_factory=dict)
    """For each chip, the positions of the problems that were timed on it."""
    shapes: Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    """Hashes of the shapes that it was trained on."""

    def to_bytes(self) -> bytes:
        arrays = {f"trees/{f.name}": getattr(self.trees, f.name) for f in fields(Trees)} | {"shapes": self.shapes}
        arrays |= {f"coverage/{arch}": positions for arch, positions in self.coverage.items()}
        members = {f"{name}.npy": _npy(array) for name, array in sorted(arrays.items())}
        manifest = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _ARRAY_FIELDS}
        manifest |= {"format": FORMAT, "chips": sorted(self.constants)}
        manifest["checksum"] = _checksum(manifest, members)
        members["manifest.json"] = json.dumps(manifest, indent=1, sort_keys=True).encode()
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, data in members.items():  # a bare ZipInfo has a fixed date, so equal models give equal bytes
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()

    def save(self, path: Path) -> None:
        write_atomically(path, self.to_bytes())

    def denied_for(self, problem: Any, chip: Chip) -> list[Config]:
        """List the configs that hung, crashed or were wrong on this problem."""
        if not self.denied:
            return []
        problems = ops.get(self.op).same_programs(problem)
        return [config for key in self._keys_for(problems, chip) for config in self.denied.get(key, ())]

    def winners_for(self, problem: Any, chip: Chip) -> list[dict[str, Any]]:
        """List the swept winners that may serve this problem, in order of preference."""
        if not self.winners:
            return []
        problems = ops.get(self.op).same_goal(problem)
        return [self.winners[key] for key in self._keys_for(problems, chip) if key in self.winners]

    def _keys_for(self, problems: Sequence[Any], chip: Chip) -> list[str]:
        """List the keys that apply on this chip. A one-chip result holds on any board with the same hardware."""
        chip_keys = [chip.key]
        if ops.get(self.op).is_on_one_chip(problems[0], chip):
            hardware = hardware_of(chip.key)
            chip_keys += [key for key in self._chip_keys if key != chip.key and hardware_of(key) == hardware]
        return [entry_key(chip_key, to_json(problem)) for problem in problems for chip_key in chip_keys]

    @cached_property
    def _chip_keys(self) -> list[str]:
        return _chip_keys_in([*self.winners, *self.denied])

    @cached_property
    def swept_hardware(self) -> list[str]:
        """List the kinds of chip that have winners."""
        return sorted({hardware_of(key) for key in _chip_keys_in(self.winners)})

    def require(self, arch: str) -> None:
        if arch not in self.constants:
            serves = " and ".join(self.constants)
            cure = f"use one that was trained on {arch} rows, and exported for that chip"
            raise InputError(f"this {self.op} artifact is for {serves}, not {arch}; {cure}")


def entry_key(chip_key: str, problem_json: str) -> str:
    return f"{chip_key} {problem_json}"


def hardware_of(chip_key: str) -> str:
    """Leave the board out of a chip's key. The rest decides a one-chip time: the arch, the grid and the DRAM banks."""
    return " ".join(chip_key.split()[-3:])


def _chip_keys_in(entry_keys: Iterable[str]) -> list[str]:
    return sorted({key.partition(" {")[0] for key in entry_keys})


def load(path: Path) -> Artifact:
    """Read an artifact, or the model in a folder that `train` wrote."""
    path = path / MODEL_FILE if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"there is no artifact at {path}; make one with `mmtune train` and `mmtune export`")
    check_size(path, MAX_FILE_BYTES, "an artifact")
    data = path.read_bytes()
    try:
        return _parsed(data, path)
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib, json and numpy each have their own ways to fail on damage
        raise InputError(f"{path} is cut short, damaged or no artifact ({error}); copy or export it again") from None


def _parsed(data: bytes, path: Path) -> Artifact:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError("it unpacks to over 1 GiB")
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop("manifest.json"))
    if manifest["format"] > FORMAT:
        raise InputError(f"{path} has format {manifest['format']}, and this mmtune reads {FORMAT}; upgrade mmtune")
    if manifest.pop("checksum") != _checksum(manifest, members):
        raise InputError(f"{path} was altered after it was written (its checksum is wrong); export it again")
    arrays = {name[:-4]: np.load(io.BytesIO(raw), allow_pickle=False) for name, raw in members.items()}

    def folder(prefix: str) -> dict[str, Array]:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    del manifest["format"], manifest["chips"]
    return Artifact(**manifest, trees=Trees(**folder("trees/")), coverage=folder("coverage/"), shapes=arrays["shapes"])


def _npy(array: Array) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _checksum(manifest: dict[str, Any], members: dict[str, bytes]) -> str:
    parts = [
        json.dumps(manifest, sort_keys=True).encode(),
        *(name.encode() + members[name] for name in sorted(members)),
    ]
    return hashlib.sha256(b"".join(parts)).hexdigest()
