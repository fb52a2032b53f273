"""Finding the log files behind the user's paths, and opening each as plain bytes.

Decompression is driven by hand, for two reasons. The file objects of `zstandard` do not report data that is
cut short, and `zipfile` reads no Zstandard, which Inspect writes, before Python 3.14.
"""

import os
import re
import shutil
import stat
import struct
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import zstandard

from knowdo.core.errors import InputError
from knowdo.data import guard_postgres, permissions
from knowdo.data.files import expand_user
from knowdo.traces.guard_log import is_guard_log, is_guard_side_file
from knowdo.traces.side_files import side_files
from knowdo.traces.values import FREE_UNPACKED, MAX_RATIO, MAX_RECORD, MAX_UNPACKED, Loss

_STEP = 1024  # bytes decompressed at a time, which Zstandard can expand to 32 MB
_METHODS = {zipfile.ZIP_DEFLATED: "deflate", 93: "Zstandard"}

_EXPORT = re.compile(
    rb'\xef\xbb\xbf"kind","file","place",|\{"kind": "\w+", "file": ".*?", "place": "'
    rb'|\{"id": "\w+: .*?, .*?", "question": "'
)
_LICENCE_OR_README = re.compile(r"(licen[cs]e|readme|copying|notice)([-.].*)?", re.I)


@dataclass(frozen=True)
class LogSource:
    """A file or a pipe to read."""

    name: str
    path: Path | None
    """None for standard input, and for a guard's log on PostgreSQL."""
    size: int | None
    """None for a pipe."""
    named: bool
    """The user named it, as opposed to a folder that holds it."""


def find_sources(paths: Sequence[str], skip: Callable[[str], None]) -> list[LogSource]:
    """Every file that the paths name or hold, once each."""
    found: dict[object, LogSource] = {}
    for given in paths:
        if given == "-":
            found[given] = LogSource("standard input", None, None, True)
            continue
        if guard_postgres.is_shared_log(given):
            found[guard_postgres.LOG_NAME] = LogSource(guard_postgres.LOG_NAME, None, None, True)
            continue
        top = expand_user(given)
        try:
            if is_guard_side_file(top):
                continue
            status = top.stat()
        except (OSError, ValueError) as error:
            raise InputError(f"{_unreadable(top, error)} Check the path.") from None
        folder = stat.S_ISDIR(status.st_mode)
        files = list(_walk(top, skip)) if folder else [(top, status)]
        if not files:
            raise InputError(f"{_name(top)} holds no log files. Name a log, or a folder of logs.")
        for path, status in files:
            identity = (status.st_dev, status.st_ino) if status.st_ino else path.resolve()
            if identity not in found or not folder:
                size = status.st_size if stat.S_ISREG(status.st_mode) else None
                found[identity] = LogSource(_name(path), path, size, not folder)
    for source in found.values():
        permissions.inherit(source.path)
    return list(found.values())


def _walk(top: Path, skip: Callable[[str], None]) -> Iterator[tuple[Path, os.stat_result]]:
    visited: set[Path] = set()
    walk = os.walk(
        top, onerror=lambda error: skip(Loss(_unreadable(error.filename, error))), followlinks=True
    )
    for folder, folders, names in walk:
        real = Path(folder).resolve()
        if real in visited or _is_run_folder(Path(folder), names):
            folders.clear()
            continue
        visited.add(real)
        passed_over = side_files(real, folders, names)
        folders[:] = sorted(name for name in {*folders} - passed_over if not name.startswith("."))
        for name in sorted({*names} - passed_over):
            if name.startswith(".") or _LICENCE_OR_README.fullmatch(name):
                continue
            path = Path(folder, name)
            try:
                if is_guard_side_file(path):
                    continue
                status = path.stat()
            except OSError as error:
                skip(Loss(_unreadable(path, error)))
                continue
            if stat.S_ISREG(status.st_mode) and (is_guard_log(path) or not is_export(path)):
                yield path, status


def is_export(path: Path) -> bool:
    """Whether `knowdo scan --export` wrote the file."""
    with suppress(OSError), path.open("rb") as file:
        return bool(_EXPORT.match(file.read(5000)))
    return False


def _is_run_folder(folder: Path, names: Sequence[str]) -> bool:
    """Whether knowdo wrote the folder, as a run or a report."""
    with suppress(OSError):
        if "run.db" not in names and "report.html" in names:
            with (folder / "report.html").open("rb") as file:
                return b"<title>knowdo " in file.read(1000)
    return "run.db" in names


def _name(path: object) -> str:
    return re.sub("[\0-\x1f\ud800-\udfff]", "\ufffd", str(path))


def _unreadable(path: object, error: Exception) -> str:
    return f"{_name(path)} cannot be read: {getattr(error, 'strerror', None) or error}."


@contextmanager
def open_source(source: LogSource, skip: Callable[[str], None]) -> Iterator[BinaryIO]:
    """Open a source as a seekable file. Pipes and compressed files go through a temporary file."""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(source.path.open("rb")) if source.path else _standard_input()
            if source.size is None:
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(file, copy)
                copy.seek(0)
                file = copy
            if compression := _compression_of(file):
                copy = stack.enter_context(tempfile.TemporaryFile())
                _copy_whole_lines(
                    _decompress(file, size_of(file), compression, UnpackBudget(source.name)),
                    copy,
                    source.name,
                    skip,
                )
                file = copy
        except OSError as error:
            raise InputError(_unreadable(source.name, error)) from None
        yield file


def size_of(file: BinaryIO) -> int:
    """The file's size in bytes. This rewinds it."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


def _standard_input() -> BinaryIO:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("Nothing is piped to standard input. Pipe a log in, or name a file.")
    return sys.stdin.buffer


class DamagedData(ValueError):
    """Compressed data is broken or cut short."""


@dataclass
class UnpackBudget:
    """Stops a decompression bomb. All the members of an archive share one budget."""

    name: str
    read: int = 0
    unpacked: int = 0

    def spend(self, read: int, unpacked: int) -> None:
        """Count bytes that were read and unpacked, and raise InputError beyond the limit."""
        self.read += read
        self.unpacked += unpacked
        if self.unpacked > min(MAX_UNPACKED, max(FREE_UNPACKED, MAX_RATIO * self.read)):
            raise InputError(
                f"{self.name} unpacks to more than the limit of {MAX_RATIO} times its size or "
                f"{MAX_UNPACKED:,} bytes. If you trust it, unpack it first."
            )


def _compression_of(file: BinaryIO) -> str | None:
    start = file.read(4)
    file.seek(0)
    if start == b"\x28\xb5\x2f\xfd" or start[1:] == b"\x2a\x4d\x18":
        return "Zstandard"
    return "gzip" if start.startswith(b"\x1f\x8b") else None


def _decompressor(compression: str) -> Any:
    if compression == "Zstandard":
        return zstandard.ZstdDecompressor().decompressobj()
    return zlib.decompressobj(31 if compression == "gzip" else -15)


def _decompress(file: BinaryIO, size: int, compression: str, budget: UnpackBudget) -> Iterator[bytes]:
    """Decompress the next `size` bytes, through any number of frames."""
    decompressor = None
    while size > 0 and (data := file.read(min(_STEP, size))):
        size -= len(data)
        budget.spend(len(data), 0)
        while data and (decompressor or data.strip(b"\0")):
            decompressor = decompressor or _decompressor(compression)
            try:
                chunk = decompressor.decompress(data)
            except (zlib.error, zstandard.ZstdError):
                raise DamagedData(f"the {compression} data is damaged") from None
            budget.spend(0, len(chunk))
            yield chunk
            data, decompressor = (decompressor.unused_data, None) if decompressor.eof else (b"", decompressor)
    if decompressor:
        raise DamagedData(f"the {compression} data is cut short")


def read_member(file: BinaryIO, entry: zipfile.ZipInfo, budget: UnpackBudget) -> bytes:
    """The content of a member of a zip archive, checked against its CRC."""
    too_large = DamagedData(f"it is larger than the limit of {MAX_RECORD:,} bytes")
    if max(entry.file_size, entry.compress_size) > MAX_RECORD:
        raise too_large
    file.seek(entry.header_offset if 0 <= entry.header_offset < MAX_UNPACKED else 0)
    header = file.read(30)
    if len(header) < 30 or not header.startswith(b"PK\x03\x04"):
        raise DamagedData("the archive is damaged")
    file.seek(sum(struct.unpack("<HH", header[26:])), 1)
    data = bytearray()
    if entry.compress_type == zipfile.ZIP_STORED:
        data += file.read(entry.compress_size)
    elif entry.compress_type in _METHODS:
        for chunk in _decompress(file, entry.compress_size, _METHODS[entry.compress_type], budget):
            data += chunk
            if len(data) > MAX_RECORD:
                raise too_large
    else:
        raise DamagedData("it is packed with neither deflate nor Zstandard")
    if zlib.crc32(data) != entry.CRC:
        raise DamagedData("its checksum is wrong")
    return bytes(data)


def _copy_whole_lines(
    chunks: Iterator[bytes], copy: BinaryIO, name: str, skip: Callable[[str], None]
) -> None:
    """Write the chunks to `copy`. If the data is damaged, keep the whole lines before the damage."""
    lines = end = 0
    try:
        for chunk in chunks:
            if b"\n" in chunk:
                lines, end = lines + chunk.count(b"\n"), copy.tell() + chunk.rindex(b"\n") + 1
            copy.write(chunk)
    except DamagedData as error:
        skip(Loss(f"{name}, line {lines + 1}: {error}, so the rest of the file is lost."))
        if end:
            copy.truncate(end)
    copy.seek(0)
