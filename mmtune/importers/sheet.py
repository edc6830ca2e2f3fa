"""Read a CSV file as people really save it: gzipped, in any usual encoding and delimiter, under a title."""

import codecs
import csv
import gzip
import io
import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mmtune.errors import InputError
from mmtune.files import MIB, check_size

MAX_BYTES = 512 * MIB
_HEADER_WITHIN_LINES = 30
_EMPTY = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")
_FLAGS = {"1": True, "true": True, "yes": True, "y": True, "0": False, "false": False, "no": False, "n": False}


def column_name(text: str) -> str:
    """Case, spacing and underscores don't matter."""
    return "_".join(text.replace("_", " ").replace("-", " ").lower().split())


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]
    columns: dict[str, int]
    delimiter: str

    def text(self, name: str) -> str:
        index = self.columns.get(column_name(name), len(self.cells))
        text = self.cells[index].replace("\xa0", " ").strip() if index < len(self.cells) else ""
        return "" if text.lower() in _EMPTY else text

    def number(self, name: str) -> float | None:
        if not (text := self.text(name)):
            return None
        digits = re.sub(r"[\s']", "", text)
        group, point = (".", ",") if self.delimiter == ";" else (",", ".")
        if self.delimiter != "," and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", digits):
            raise InputError(f"{name} is {text!r}, which could be thousands or a fraction; save it without separators")
        if re.fullmatch(rf"[1-9]\d{{0,2}}([{group}]\d{{3}})+([{point}]\d+)?", digits):
            digits = digits.replace(group, "")
        try:
            value = float(digits.replace(point, "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InputError(f"{name} is {text!r}; write a plain number")
        return value

    def whole(self, name: str) -> int | None:
        value = self.number(name)
        if value is not None and not value.is_integer():
            raise InputError(f"{name} is {self.text(name)!r}; write a whole number")
        return None if value is None else int(value)

    def flag(self, name: str) -> bool | None:
        text = re.sub(r"[.,]0+$", "", self.text(name).lower())
        if text and text not in _FLAGS:
            raise InputError(f"{name} is {self.text(name)!r}; write 0 or 1")
        return _FLAGS.get(text)


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    rows: list[Row]

    def has(self, name: str) -> bool:
        return column_name(name) in map(column_name, self.header)

    def require(self, *names: str) -> None:
        if missing := [name for name in names if not self.has(name)]:
            raise InputError(f"{self.path} has no {missing[0]} column; add it, or export the file again in full")


def read(path: Path, landmarks: Sequence[str], kind: str) -> Sheet:
    """The header is the first line with one of the `landmarks` as a column. `kind` names the file that is wanted."""
    lines = io.StringIO(_text(path), newline="").readlines()
    wanted = set(map(column_name, landmarks))
    csv.field_size_limit(2**26)
    try:
        for start, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
            for delimiter in ",;\t|":
                header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if len(header) > 1 and wanted & set(map(column_name, header)):
                    return Sheet(path, header, _rows(path, lines, start + 1, delimiter, header))
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV ({error}); save it again as CSV") from None
    raise InputError(f"{path} has no header with {' or '.join(landmarks)}; give {kind}")


def _rows(path: Path, lines: list[str], start: int, delimiter: str, header: list[str]) -> list[Row]:
    names = [column_name(name) for name in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}; remove one")
    columns, rows = {name: index for index, name in enumerate(names)}, []
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{path}, line {start + reader.line_num}: more cells than columns; quote cells with {delimiter!r}"
            )
        if any(cell.strip() for cell in cells) and cells != header:
            rows.append(Row(start + reader.line_num, cells, columns, delimiter))
    whole = min(len(header), len(rows[-2].cells)) if len(rows) > 1 else len(header)
    if rows and len(rows[-1].cells) < whole and not lines[-1].endswith(("\n", "\r")):
        raise InputError(f"{path} ends in the middle of line {rows[-1].line}; copy it again, or remove that line")
    return rows


def _gunzip(path: Path, data: bytes) -> bytes:
    """Unpack a gzip file, once a pass that keeps nothing has shown that it is within the limit."""
    try:
        with gzip.open(io.BytesIO(data)) as unpacked:
            if unpacked.seek(MAX_BYTES + 1) > MAX_BYTES:
                raise InputError(
                    f"{path} unpacks past the limit of {MAX_BYTES // MIB} MiB for a table; split it into smaller files"
                )
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}); copy it again") from None


def _text(path: Path) -> str:
    if path.is_dir():
        raise InputError(f"{path} is a folder; name the files in it, as in {path / '*.csv'}")
    if not path.is_file():
        raise InputError(f"there is no file {path}; check the name")
    check_size(path, MAX_BYTES, "a table")
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = _gunzip(path, data)
    if data.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook, an archive or Parquet; save it as CSV")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
