"""What every family of puzzles gives."""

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


def methods(novelty: Novelty, usual: str, altered: str) -> tuple[str, str]:
    return (altered, usual) if novelty == "altered" else (usual, altered)
