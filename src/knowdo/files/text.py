"""Reading a small text file however its editor saved it."""

import codecs
from pathlib import Path

from knowdo.core.errors import InputError
from knowdo.files import permissions

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, limit: int) -> str:
    """The file's text with Unix line ends. A file of more than `limit` bytes is refused."""
    permissions.inherit(path)
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise InputError(f"{path} is larger than the limit of {limit:,} bytes.")
    text = _decode(data, path).lstrip("\ufeff").rstrip("\x1a")
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def wide_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, by a file's mark or by the zeros in its first character."""
    for mark, name in _MARKS:
        if start.startswith(mark):
            return name
    if start[:3] == b"\0\0\0" or start[1:4] == b"\0\0\0":
        return "utf-32-be" if start[0] == 0 else "utf-32-le"
    if b"\0" in start[:2]:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return None


def _decode(data: bytes, path: Path) -> str:
    wide = wide_encoding(data)
    try:
        return data.decode(wide or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    if not wide and _looks_western(data):
        return data.decode("cp1252")
    raise InputError(f"{path}, line {line}: cannot tell the text's encoding. Save the file as UTF-8.")


def _looks_western(data: bytes) -> bool:
    """Windows-1252 text has accents here and there; other scripts have runs of high bytes."""
    run = 0
    for byte in data:
        run = run + 1 if byte > 127 else 0
        if run > 2 or byte in b"\x81\x8d\x8f\x90\x9d":
            return False
    return True
