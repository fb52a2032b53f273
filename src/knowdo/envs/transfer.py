"""Problems of other kinds than the counting stories. They test transfer, so nothing is trained on them."""

from dataclasses import dataclass

from knowdo.core.items import Expected, Problem
from knowdo.core.seeds import Rng, shuffled, stream

DOMAINS = ("comparisons", "products")
MOST_FACTOR = 9

_NAMES = (
    "Ada Ben Cleo Dev Elsa Femi Gus Hana Ivan Jade Kofi Lena Milo Nora Otto Pia Quinn Rosa Seth Tara Uma "
    "Vic Wes Xena Yuri Zara Abel Bea Carl Dina Eric Faye Glen"
)
_THINGS = (
    "shells cards beads nails spoons plums kites maps keys socks pens cups drums bells ropes seeds tiles "
    "lamps combs dice pins flags bowls limes rings nuts jugs caps pegs figs mugs toys"
)
_EXAMPLE_THINGS = ("buttons", "candles", "ribbons", "tickets")
_PHRASES = {"+": "{} more than", "-": "{} fewer than", "*": "{} times as many as"}


@dataclass(frozen=True)
class Chain:
    """Each person's amount is given by the last one's."""

    things: str
    names: tuple[str, ...]
    start: int
    links: tuple[tuple[str, int], ...]

    @property
    def text(self) -> str:
        told = [
            f"{name} has {_PHRASES[sign].format(size)} {before}."
            for before, name, (sign, size) in zip(self.names, self.names[1:], self.links, strict=False)
        ]
        first, last = self.names[0], self.names[-1]
        return " ".join(
            [f"{first} has {self.start} {self.things}.", *told, f"How many {self.things} does {last} have?"]
        )

    def worked(self, slip_at: int = -1) -> tuple[str, int]:
        total, lines = self.start, []
        for at, (sign, size) in enumerate(self.links):
            before, total = total, _applied(total, sign, size) + (at == slip_at)
            lines.append(f"{before} {sign} {size} = {total}")
        return "\n".join([*lines, f"Answer: {total}"]), total

    def solution(self) -> str:
        return self.worked()[0]


def _applied(total: int, sign: str, size: int) -> int:
    return total * size if sign == "*" else total + size if sign == "+" else total - size


def _drawn(domain: str, things: str, rng: Rng, steps: int, largest: int) -> Chain:
    """In products, one link multiplies."""
    total = start = int(rng.integers(largest, 2 * largest + 1))
    links, product = [], int(rng.integers(steps)) if domain == "products" else None
    for at in range(steps):
        size = int(rng.integers(2, (min(largest, MOST_FACTOR) if at == product else largest) + 1))
        sign = "*" if at == product else "-" if rng.random() < 0.5 and total - size >= 2 else "+"
        links.append((sign, size))
        total = _applied(total, sign, size)
    return Chain(things, shuffled(rng, tuple(_NAMES.split()))[: steps + 1], start, tuple(links))


def problem(domain: str, seed: int, index: int, steps: int, largest: int) -> Problem:
    kinds = _THINGS.split()
    things, rng = kinds[index % len(kinds)], stream(seed, domain, index)
    chain = _drawn(domain, things, rng, steps, largest)
    (right, answer), (wrong, _) = chain.worked(), chain.worked(int(rng.integers(steps)))
    return Problem(chain.text, (Expected(answer),), f"{domain}/{things}", right, wrong)


def examples(domain: str, steps: int) -> list[Chain]:
    return [_drawn(domain, things, stream(domain, things), steps, 5) for things in _EXAMPLE_THINGS]
