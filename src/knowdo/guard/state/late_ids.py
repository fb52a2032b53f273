"""The ids of decisions that went out before they could be stored.

Such a decision waits in one worker's memory, and is lost if that worker dies. So its id carries, encrypted,
what a reward needs, and any worker can take feedback for it.
"""

import hashlib
import json
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

LONGEST_ID = 200
CARRIED = ("traffic", "kind", "choice", "context", "sent")
"""The columns that an id carries."""
_LATE_ID = re.compile(r"(dec_([0-9a-f]{11})[0-9a-f]{16})(?:_([\w-]+))?_late", re.A)


@dataclass(frozen=True)
class LateId:
    """The parts of such an id."""

    first: str
    """The id under which the first write was tried, and may have succeeded."""
    time: float
    encrypted: str

    def cells(self, salt: str) -> list[str | None] | None:
        """The values of `CARRIED`, or None if the id has none or was not made with this salt."""
        with suppress(ValueError, InvalidTag):
            data = urlsafe_b64decode(self.encrypted + "===")
            if _encoded(data) == self.encrypted:  # another spelling would get a row and a reward of its own
                return list(json.loads(_cipher(salt).decrypt(data, [self.first.encode()])))
        return None


def parse(decision_id: str) -> LateId | None:
    """The parts of a late id, or None for any other."""
    found = _LATE_ID.fullmatch(decision_id)
    return found and LateId(found[1], int(found[2], 16) / 1000, found[3] or "")


def first_id(decision_id: str) -> str:
    """The id that a decision had before it was late, if it ever was."""
    return late.first if (late := parse(decision_id)) else decision_id


def plain(first: str) -> str:
    """A late id that carries nothing."""
    return f"{first}_late"


def carrying(first: str, cells: Sequence[str | None], salt: str) -> str:
    """A late id with the values of `CARRIED`, if they fit."""
    text = json.dumps(cells, ensure_ascii=False, separators=(",", ":")).encode()
    encrypted = _encoded(_cipher(salt).encrypt(text, [first.encode()]))
    return whole if len(whole := f"{first}_{encrypted}_late") <= LONGEST_ID else plain(first)


def _encoded(data: bytes) -> str:
    return urlsafe_b64encode(data).decode().rstrip("=")


def _cipher(salt: str) -> AESSIV:
    return AESSIV(hashlib.sha256(f"knowdo late ids {salt}".encode()).digest())
