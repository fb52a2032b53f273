"""What every family of puzzles gives."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Novelty = Literal["canonical", "relabelled", "altered"]
VARIANTS = 4
"""Sets of new labels, and of new bases."""
NONSENSE = (
    ("zop", "kir", "vam", "dux"),
    ("mek", "tiv", "sul", "gaz"),
    ("fep", "nur", "wix", "lod"),
    ("jat", "ryn", "bok", "hiz"),
)
_MARKER = re.compile(r"\banswer[ \t*_]{0,4}(?:[:=]|is\b|$)", re.I | re.M)


@dataclass(frozen=True)
class Puzzle:
    rule: str
    text: str
    ask: str
    steps: tuple[str, ...]
    """Of a shortest solution."""
    solution: str
    solved_by: Callable[[str], bool]
    at: int
    """The step that is asked about. Under an altered rule, it is one at which the rule matters."""
    decoy: str
    """A step that is wrong there."""
    methods: tuple[str, str]
    """A true statement of how to go about it, and one that belongs to the other rule."""


def answer_part(reply: str) -> str | None:
    """What follows the last marker of an answer that anything follows."""
    parts = _MARKER.split(reply)[1:]
    return next((part for part in reversed(parts) if re.search(r"[^\W_]", part)), None)


def plan_part(reply: str, step: str) -> str:
    """The first paragraph of the answer in which the pattern `step` occurs; with no marker, all the reply."""
    if (answer := answer_part(reply)) is None:
        return reply
    return next((part for part in re.split(r"\n\s*\n", answer) if re.search(step, part, re.I)), "")


def methods(novelty: Novelty, usual: str, altered: str) -> tuple[str, str]:
    return (altered, usual) if novelty == "altered" else (usual, altered)
