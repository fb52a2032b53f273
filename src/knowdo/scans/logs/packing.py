"""Unpacking gzip, Zstandard and the members of a zip file, within limits."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import zstandard

from knowdo.core.errors import InputError
from knowdo.scans.logs.limits import FREE_UNPACKED, MAX_RATIO, MAX_RECORD, MAX_UNPACKED

_STEP = 1024  # Zstandard can make 32 MB of this much.
_METHODS = {zipfile.ZIP_DEFLATED: "deflate", 93: "Zstandard"}


class Damaged(ValueError):
    pass


@dataclass
class Allowance:
    """One file's account, which all the members of an archive share."""

    name: str
    read: int = 0
    made: int = 0

    def spend(self, read: int, made: int) -> None:
        self.read += read
        self.made += made
        if self.made > min(MAX_UNPACKED, max(FREE_UNPACKED, MAX_RATIO * self.read)):
            raise InputError(
                f"{self.name} unpacks to more than the limit of {MAX_RATIO} times its size or "
                f"{MAX_UNPACKED:,} bytes. If you trust it, unpack it first."
            )


def packing_of(file: BinaryIO) -> str | None:
    start = file.read(4)
    file.seek(0)
    if start == b"\x28\xb5\x2f\xfd" or start[1:] == b"\x2a\x4d\x18":
        return "Zstandard"
    return "gzip" if start.startswith(b"\x1f\x8b") else None


def _unpacker(packing: str) -> Any:
    if packing == "Zstandard":
        return zstandard.ZstdDecompressor().decompressobj()
    return zlib.decompressobj(31 if packing == "gzip" else -15)


def unpacked(file: BinaryIO, size: int, packing: str, allowance: Allowance) -> Iterator[bytes]:
    """What the next `size` bytes hold, through any number of frames."""
    unpacker = None
    while size > 0 and (data := file.read(min(_STEP, size))):
        size -= len(data)
        allowance.spend(len(data), 0)
        while data and (unpacker or data.strip(b"\0")):
            unpacker = unpacker or _unpacker(packing)
            try:
                chunk = unpacker.decompress(data)
            except (zlib.error, zstandard.ZstdError):
                raise Damaged(f"the {packing} data is damaged") from None
            allowance.spend(0, len(chunk))
            yield chunk
            data, unpacker = (unpacker.unused_data, None) if unpacker.eof else (b"", unpacker)
    if unpacker:
        raise Damaged(f"the {packing} data is cut short")


def member(file: BinaryIO, entry: zipfile.ZipInfo, allowance: Allowance) -> bytes:
    """Read past `zipfile`, which knows no Zstandard before Python 3.14."""
    too_large = Damaged(f"it is larger than the limit of {MAX_RECORD:,} bytes")
    if max(entry.file_size, entry.compress_size) > MAX_RECORD:
        raise too_large
    file.seek(entry.header_offset if 0 <= entry.header_offset < MAX_UNPACKED else 0)
    header = file.read(30)
    if len(header) < 30 or not header.startswith(b"PK\x03\x04"):
        raise Damaged("the archive is damaged")
    file.seek(sum(struct.unpack("<HH", header[26:])), 1)
    data = bytearray()
    if entry.compress_type == zipfile.ZIP_STORED:
        data += file.read(entry.compress_size)
    elif entry.compress_type in _METHODS:
        for chunk in unpacked(file, entry.compress_size, _METHODS[entry.compress_type], allowance):
            data += chunk
            if len(data) > MAX_RECORD:
                raise too_large
    else:
        raise Damaged("it is packed with neither deflate nor Zstandard")
    if zlib.crc32(data) != entry.CRC:
        raise Damaged("its checksum is wrong")
    return bytes(data)
