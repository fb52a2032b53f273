"""Adding two numbers, a column to a step. Relabelled, digits are letters; altered, the base is not ten."""

import re
from itertools import accumulate

from knowdo.core.seeds import Rng
from knowdo.envs.puzzles.base import Novelty, Puzzle, methods, parted, without_asides

_DIGITS = "0123456789"
_LETTERS = ("QMZKRWJTXP", "HVNCYGSLDF", "TBXWQLKZRM", "PJFRDNVHGC")
_BASES = (8, 9, 7, 6)
_REMARK = re.compile(r"\bbase[ -]?\d+|(?<=\w)\(\d+\)|\b(?:which|that) (?:is|equals)\b.*", re.I)


def _stated(reply: str, symbols: str) -> str:
    """The one number in the answer's first line that has any or, with no marker, the last of the last."""
    before, marked = parted(reply)
    number = rf"\b[{symbols}]+(?:(?:, ?| )[{symbols}]+)*(?![A-Za-z0-9])"
    written = [line for line in (marked or before).splitlines() if re.search(r"[^\W_]", line)]
    lines = (without_asides(_REMARK.sub("", line), number) for line in written[0 if marked else -1 :])
    found = [runs for line in lines if (runs := re.findall(number, line.rpartition("=")[2]))]
    if not found or (marked and len(found[0]) > 1):
        return ""
    return re.sub(r"\W", "", found[0][-1]).lstrip(symbols[0])


def _carrying(rng: Rng, base: int, carry: int, least: int) -> int:
    """The sum of a random column that carries."""
    while (total := int(rng.integers(least, base, size=2).sum()) + carry) < base:
        pass
    return total


def make(rng: Rng, size: int, novelty: Novelty, variant: int) -> Puzzle:
    base = _BASES[variant] if novelty == "altered" else 10
    symbols = _LETTERS[variant] if novelty == "relabelled" else _DIGITS
    while True:  # the lowest column is first
        columns: list[list[int]] = rng.integers(base, size=(size, 2)).tolist()
        carries = list(accumulate(columns, lambda carry, pair: (carry + sum(pair)) // base, initial=0))
        if not (all(columns[-1]) and any(carries)):
            continue
        sums = [sum(pair) + carry for pair, carry in zip(columns, carries, strict=False)]
        at = int(rng.choice([place for place in range(size) if carries[place + 1]]))
        # The wrong sum is drawn as the right one was, so that neither its length nor its size tells.
        if (wrong := _carrying(rng, base, carries[at], int(at == size - 1))) != sums[at]:
            break

    def spelt(digits: object) -> str:
        return str(digits).translate(str.maketrans(_DIGITS, symbols))

    def line(place: int, total: int) -> str:
        written = 10 * (total // base) + total % base
        return spelt(f"{columns[place][0]} + {columns[place][1]} + {carries[place]} = {written}")

    first, second = (spelt("".join(str(pair[side]) for pair in reversed(columns))) for side in (0, 1))
    total = spelt("1" * carries[-1] + "".join(str(one % base) for one in reversed(sums)))
    steps = tuple(map(line, range(size), sums))
    key = ", ".join(f"{letter} is {digit}" for digit, letter in enumerate(symbols))
    other = _BASES[variant]
    return Puzzle(
        f"Add numbers in base {base}, column by column from the right. "
        + f"Every digit is written as a letter: {key}. " * (symbols != _DIGITS)
        + f"A step adds a column's two digits and its carry, and gives the sum in base {base}.",
        f"{first} + {second}",
        'Write a step a line, then "Answer:" and the sum.',
        steps,
        "\n".join([*steps, f"Answer: {total}"]),
        lambda reply: _stated(reply, symbols) == total,
        at,
        line(at, wrong),
        methods(novelty, *(f"A column carries once it reaches {n} units." for n in (10, other))),
    )
