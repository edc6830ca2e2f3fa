"""A compiler that compiles nothing.

ttnn builds kernels even for a device that never runs them, and checks L1 only after it has. Its real compiler is not
in the wheel, so a mock board gets one that writes empty objects and "links" a program that returns at once.
"""

import struct
from pathlib import Path

_COMPILER = """#!/bin/sh
# Stands in for SFPI on a mock board.
make=program
for word; do
    case $previous in
        -o) target=$word ;;
        -MF) depfile=$word ;;
    esac
    case $word in
        --version) echo "mmtune null compiler"; exit ;;
        -c | c++-header) make=object ;;
    esac
    previous=$word
done
if [ "$depfile" ]; then printf '%s:\\n' "$target" >"$depfile"; fi
if [ $make = object ]; then : >"$target"; else exec cat "$0.elf" >"$target"; fi
"""
_LOAD_ADDRESS = 0x8000
_HEADER, _SEGMENT, _SECTION = struct.Struct("<16sHHIIIIIHHHHHH"), struct.Struct("<8I"), struct.Struct("<10I")


def _empty_program() -> bytes:
    """A 32-bit RISC-V executable with the sections that tt-metal's loader insists on."""
    code = struct.pack("<I", 0x00008067) * 4  # ret
    names = ["", ".text", ".rela.text", ".symtab", ".strtab", ".shstrtab"]
    name_table = "\0".join([*names, ""]).encode().ljust(64, b"\0")
    contents = [code, struct.pack("<3I", _LOAD_ADDRESS, 0, 0), bytes(16), bytes(4), name_table]
    kinds = [  # type, flags, address, link, info, entry size
        (1, 0x6, _LOAD_ADDRESS, 0, 0, 0),
        (4, 0x40, 0, 3, 1, 12),
        (2, 0, 0, 4, 1, 16),
        (3, 0, 0, 0, 0, 0),
        (3, 0, 0, 0, 0, 0),
    ]
    offset = code_offset = 128
    sections = [bytes(_SECTION.size)]
    for name, data, (kind, flags, address, link, info, entry) in zip(names[1:], contents, kinds, strict=True):
        at = name_table.index(f"\0{name}\0".encode()) + 1
        sections.append(_SECTION.pack(at, kind, flags, address, offset, len(data), link, info, 4, entry))
        offset += len(data)
    sizes = (_HEADER.size, _SEGMENT.size, 1, _SECTION.size, len(names), len(names) - 1)
    header = _HEADER.pack(b"\x7fELF\x01\x01\x01", 2, 243, 1, _LOAD_ADDRESS, _HEADER.size, offset, 0, *sizes)
    segment = _SEGMENT.pack(1, code_offset, _LOAD_ADDRESS, _LOAD_ADDRESS, len(code), len(code), 0x5, 4)
    return b"".join([(header + segment).ljust(code_offset, b"\0"), *contents, *sections])


def make_runtime_root(root: Path, package: Path) -> None:
    """Fill `root` with links to ttnn's own files, and the null compiler. The package is only read."""
    compiler = root / "runtime/sfpi/compiler/bin/riscv-tt-elf-g++"
    compiler.parent.mkdir(parents=True)
    compiler.write_text(_COMPILER)
    compiler.chmod(0o755)
    Path(f"{compiler}.elf").write_bytes(_empty_program())
    source = package if (package / "tt_metal").is_dir() else package.parents[1]  # a wheel, or a tt-metal checkout
    for name in ("tt_metal", "ttnn", "build", "runtime/hw"):
        (root / name).symlink_to(source / name)
