"""Telling the encoding of a user's file: Unicode, Windows-1252, or another code page.

charset-normalizer is asked only about the last. On short Western texts, and on English with a few accents,
it often picks a neighbouring code page, and Windows-1252 is what Excel writes. It also accepts UTF-8 with
one stray byte as some code page. A file whose encoding is in doubt is refused.
"""

import codecs
import json
import re
from collections.abc import Callable
from typing import BinaryIO

from knowdo.core.errors import InputError

NUL_ON_ERROR = "knowdo.nul"
"""The name of a codec error handler that puts a NUL in place of bytes that do not decode."""
codecs.register_error(NUL_ON_ERROR, lambda error: ("\0", getattr(error, "end", 0)))

_CHUNK = 1 << 20
_SAMPLE_BYTES = 1 << 16
_NON_ASCII_LINE = re.compile(rb"^[\0-\t\x0b-\x7f]*+[\x80-\xff].*", re.M)
_UTF8_CHARACTER = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\x84][\x80-\xbf]")
# What other code pages look like when they are read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"[\ufffd\u0192\u02c6\u02dc\u2020\u2021\xa4\xa6\xa8\xac\xaf\xb8]"
    r"|[\xc0-\xff]{4}|[^\0-\x7f]{6}|[a-z][\xc0-\xd6\xd8-\xde\u201a\u201e\u0152\u0160\u0178\u017d]"
    r"|[A-Za-z][\u201a\u201e\u2030\u2039\u203a\xa1-\xa3\xa5\xa7\xb1\xb3\xb6\xb9\xbc-\xbf][a-z]"
    r"|[\xa3\xa5\xb1\xb3\xb6\xb9][a-z\xe0-\xff]{2}|[a-z]{3}[\xb1\xb3\xb6\xb9]|\xec[a-z]|\xfd[a-z]{0,3}\xfd"
)


def detect_encoding(
    file: BinaryIO, name: str, note: Callable[[str], None] | None = None, legacy: str | None = None
) -> str:
    """An encoding in which the whole file decodes. Raises InputError for binary data, or if in doubt.

    A file that is not Unicode is read as `legacy`, if that is given. A code page other than Windows-1252
    is guessed only if there is a `note` through which to tell the user.
    """
    encoding = _unicode_encoding(file)
    line = _first_bad_line(file, encoding, name)
    if line is None:
        return encoding
    guess = (legacy or _code_page(_non_ascii_sample(file))) if encoding == "utf-8" else None
    if not guess or not (note or legacy or guess == "cp1252") or _first_bad_line(file, guess, name):
        raise InputError(f"{name}, line {line}: cannot tell the text's encoding. Save the file as UTF-8.")
    if note:
        note(_guess_note(guess))
    return guess


def detect_encoding_despite_damage(file: BinaryIO, note: Callable[[str], None]) -> str:
    """The encoding of a log that a crash may have damaged. UTF-8, unless most non-ASCII lines are not."""
    file.seek(0)
    encoding = _unicode_encoding(file) if any(file.read(4)) else "utf-8"
    if encoding == "utf-8" and _first_bad_line(file, encoding):
        sample = _non_ascii_sample(file)
        lines = sample.decode(errors=NUL_ON_ERROR).splitlines()
        if 2 * sum("\0" in line for line in lines) > len(lines) and (guess := _code_page(sample)):
            note(_guess_note(guess))
            return guess
    return encoding


def _unicode_encoding(file: BinaryIO) -> str:
    """UTF-8, UTF-16 or UTF-32, by the byte order mark or by the zeros in the first character."""
    file.seek(0)
    return json.detect_encoding(file.read(4))


def _first_bad_line(file: BinaryIO, encoding: str, name: str | None = None) -> int | None:
    """The number of the first line that does not decode. Given the file's name, it also refuses a NUL."""
    file.seek(0)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    while True:
        chunk = file.read(_CHUNK)
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            if name and b"\0" in chunk and not encoding.startswith(("utf-16", "utf-32")):
                raise _not_text(name, line + chunk.count(b"\n", 0, chunk.index(0))) from None
            return line + error.object.count(b"\n", 0, error.start)
        if name and "\0" in text:
            raise _not_text(name, line + text.count("\n", 0, text.index("\0")))
        if not chunk:
            return None
        line += text.count("\n")


def _non_ascii_sample(file: BinaryIO) -> bytes:
    """The first lines that are not plain ASCII, since only they say anything about the encoding."""
    file.seek(0)
    sample = b""
    while len(sample) < _SAMPLE_BYTES and (chunk := file.read(_CHUNK) + file.readline(_CHUNK)):
        sample += b"".join(line + b"\n" for line in _NON_ASCII_LINE.findall(chunk))
    return sample[: sample.find(b"\n", _SAMPLE_BYTES) + 1 or None]


def _code_page(sample: bytes) -> str | None:
    """The code page of text that is not UTF-8, or None if the text leaves doubt."""
    if not _NOT_WESTERN.search(sample.decode("cp1252", "replace")):
        # UTF-8 with a stray byte would come out as Windows-1252 nonsense.
        return None if _UTF8_CHARACTER.search(sample) else "cp1252"
    from charset_normalizer import from_bytes

    matches = sorted(from_bytes(sample[:_SAMPLE_BYTES], threshold=0.1), key=lambda match: -match.coherence)
    if not matches or matches[0].coherence < 0.5 or len(sample) - len(sample.decode("ascii", "ignore")) < 40:
        return None
    rivals = [match for match in matches[1:] if str(match) != str(matches[0])]
    return None if rivals and rivals[0].coherence > matches[0].coherence - 0.1 else matches[0].encoding


def _guess_note(encoding: str) -> str:
    return f"The text is not UTF-8 and was read as {encoding}. If letters look wrong, save it as UTF-8."


def _not_text(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line}: a NUL byte, so this is not a text file. Remove the byte, or save the file "
        "as UTF-8 text."
    )
