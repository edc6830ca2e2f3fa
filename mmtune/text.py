"""Decode the text files that users write: specs and tables."""

from bs4 import UnicodeDammit

_ENCODINGS = ("utf-8", "windows-1252", "latin-1")
"""A file with no byte order mark is in the first of these that fits. Latin-1 fits any bytes, so nothing is guessed."""


def decode(data: bytes) -> str:
    """Return the text of a file in UTF-8, UTF-16 or Windows-1252."""
    return UnicodeDammit(data, user_encodings=_ENCODINGS).unicode_markup or ""
