"""What a log may ask of the machine."""

from typing import Self

MAX_RECORD = 64_000_000
"""Characters of one line, list item or Inspect sample, with its attachments filled in."""
MAX_DEPTH = 128
MAX_UNPACKED = 50_000_000_000
MAX_RATIO = 500
FREE_UNPACKED = 64_000_000
"""Bytes that may be unpacked before the ratio counts."""
MAX_UNREAD = 10_000
"""Broken lines at the start of a file, after which its format counts as unknown."""
MAX_FIELDS = 50
MAX_FIELD = 200


class Loss(str):
    """The message of a skip that may stand for any number of records."""


class Piece(str):
    """The message of a skip that stands for a share of one record, such as one of its messages."""

    share: float

    def __new__(cls, message: str, share: float) -> Self:
        piece = super().__new__(cls, message)
        piece.share = share
        return piece
