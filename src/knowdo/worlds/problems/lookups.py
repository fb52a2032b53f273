"""Questions that only the invented documents answer, in turn with everyday ones that need none."""

from knowdo.core.items import Expected, Problem
from knowdo.core.seeds import stream
from knowdo.worlds.problems.collection import facts
from knowdo.worlds.problems.subjects import EVERYDAY, TAUGHT


def problem(seed: int, index: int, taught: bool = False) -> Problem:
    """Of every five, three need a document. Each family has its turn before any has a second."""
    needed = index % 5 % 2 == 0
    if needed:
        turn = index // 5 * 3 + index % 5 // 2
        families = [[(fact.question, fact.answer) for fact in family] for family in facts(taught)]
    else:
        turn = index // 5 * 2 + index % 5 // 2
        rows = EVERYDAY[-TAUGHT:] if taught else EVERYDAY[:-TAUGHT]
        families = [[(text.replace("@", thing), answer) for thing, answer in pairs] for text, pairs in rows]
    sort = "document" if needed else "everyday"
    lap, at = divmod(turn, len(families))
    family = int(stream(seed, sort, "families", lap).permutation(len(families))[at])
    own = families[family]
    text, answer = own[stream(seed, sort, family).permutation(len(own))[lap % len(own)]]
    others = sorted({other for _, other in own} - {answer})
    wrong = others[int(stream(seed, "wrong", index).integers(len(others)))]
    expected = Expected(float(answer)) if answer.isdigit() else Expected(spellings=(answer,))
    return Problem(text, (expected,), f"{sort}/{family}", answer, wrong, needed)
