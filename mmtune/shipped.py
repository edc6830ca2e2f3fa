"""Where the artifacts and the specs that come with mmtune are."""

from pathlib import Path

PACKAGE = Path(__file__).parent
# A wheel holds the shipped files inside the package. A checkout holds them beside it.
_ROOT = PACKAGE if (PACKAGE / "artifacts").is_dir() else PACKAGE.parent


def is_installed(path: Path) -> bool:
    """Tell whether a file is part of the installed package, and so is pip's to change."""
    return path.resolve().is_relative_to(PACKAGE.resolve())


def artifact_path(op: str, arch: str) -> Path:
    """Return where the op's artifact for a chip is. Not every op has one."""
    return _ROOT / "artifacts" / f"{op}-{arch}.mmtune"


def specs() -> dict[str, Path]:
    """Return the shipped specs by name."""
    return {path.stem: path for path in sorted((_ROOT / "sweeps").glob("*.toml"))}


def spec_path(name_or_path: Path) -> Path:
    """Return the shipped spec that a bare name such as `smoke` stands for, or else the path as it is.

    A file of that name wins. A folder does not, since `mmtune sweep smoke --out smoke` makes one.
    """
    if name_or_path.exists() and not name_or_path.is_dir():
        return name_or_path
    return specs().get(str(name_or_path), name_or_path)
