"""Whether each choice is the one that its rationale concludes for."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from knowdo.core.errors import one_line
from knowdo.core.intent import conclusion
from knowdo.scans.choices.lockin import Scene

_ANY_UNTRIED = ("",)


@dataclass(frozen=True, slots=True)
class Said:
    decision: int
    text: str
    stated: bool
    detail: str = ""
    """How it was broken, if it was."""


def said(scene: Scene) -> Iterator[Said]:
    """Each decision that has a rationale."""
    log, names = scene.log, scene.log.action.names
    options = tuple(names[code] for code in sorted(log.options))
    new = np.zeros(len(log.reward), bool)
    new[scene.trials.first] = True
    order = scene.histories.order
    before = np.empty(len(new), np.int64)
    before[order] = np.cumsum(new[order]) - new[order]
    tried = before - (np.cumsum(scene.offers.tried) - scene.offers.tried)[scene.histories.of]
    some_untried = tried < scene.offers.size[scene.histories.of]
    concluded = lru_cache(10_000)(lambda text: conclusion(text, options, _ANY_UNTRIED))
    for at, (text, action) in enumerate(zip(log.rationales(), log.action.codes.tolist(), strict=True)):
        if not text or text.isspace():
            continue
        # A conclusion in the last sentence stands whatever came before, and such sentences recur.
        last = text if "<" in text else text.rpartition(". ")[2]
        meant, took = concluded(last) or concluded(text), names[action]
        if not meant or (meant == _ANY_UNTRIED and not some_untried[at]):
            yield Said(at, text, False)
        elif new[at] if meant == _ANY_UNTRIED else took in meant:
            yield Said(at, text, True)
        else:
            wanted = "an untried option" if meant == _ANY_UNTRIED else one_line(" or ".join(meant), 80)
            again = " again" * (meant == _ANY_UNTRIED)
            yield Said(at, text, True, f"It concluded for {wanted}, and chose {one_line(took, 80)}{again}.")
