"""Word problems that differ from the counting stories. They test transfer, so nothing is trained on them."""

from dataclasses import dataclass

from knowdo.core.items import Expected, Problem
from knowdo.core.seeds import Rng, shuffled, stream

DOMAINS = ("comparisons", "products")
MAX_FACTOR = 9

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
    """A problem in which each person's amount is given in terms of the previous person's."""

    things: str
    names: tuple[str, ...]
    start: int
    links: tuple[tuple[str, int], ...]

    @property
    def text(self) -> str:
        """The whole problem, with its question."""
        comparisons = [
            f"{name} has {_PHRASES[sign].format(size)} {before}."
            for before, name, (sign, size) in zip(self.names, self.names[1:], self.links, strict=False)
        ]
        first, last = self.names[0], self.names[-1]
        return " ".join(
            [
                f"{first} has {self.start} {self.things}.",
                *comparisons,
                f"How many {self.things} does {last} have?",
            ]
        )

    def worked(self, slip_at: int = -1) -> tuple[str, int]:
        """A worked solution and its result. The step at `slip_at` is off by one."""
        total, lines = self.start, []
        for at, (sign, size) in enumerate(self.links):
            before, total = total, _apply(total, sign, size) + (at == slip_at)
            lines.append(f"{before} {sign} {size} = {total}")
        return "\n".join([*lines, f"Answer: {total}"]), total

    def solution(self) -> str:
        """A right worked solution."""
        return self.worked()[0]


def _apply(total: int, sign: str, size: int) -> int:
    return total * size if sign == "*" else total + size if sign == "+" else total - size


def _draw(domain: str, things: str, rng: Rng, steps: int, largest: int) -> Chain:
    """A random chain. In the domain `products`, one link is a multiplication."""
    total = start = int(rng.integers(largest, 2 * largest + 1))
    links, product = [], int(rng.integers(steps)) if domain == "products" else None
    for at in range(steps):
        size = int(rng.integers(2, (min(largest, MAX_FACTOR) if at == product else largest) + 1))
        sign = "*" if at == product else "-" if rng.random() < 0.5 and total - size >= 2 else "+"
        links.append((sign, size))
        total = _apply(total, sign, size)
    return Chain(things, shuffled(rng, tuple(_NAMES.split()))[: steps + 1], start, tuple(links))


def problem(domain: str, seed: int, index: int, steps: int, largest: int) -> Problem:
    """The problem at this index, with a right solution and one that has a slip."""
    kinds = _THINGS.split()
    things, rng = kinds[index % len(kinds)], stream(seed, domain, index)
    chain = _draw(domain, things, rng, steps, largest)
    (right, answer), (wrong, _) = chain.worked(), chain.worked(int(rng.integers(steps)))
    return Problem(chain.text, (Expected(answer),), f"{domain}/{things}", right, wrong)


def examples(domain: str, steps: int) -> list[Chain]:
    """Chains for worked examples, about things that are never asked."""
    return [_draw(domain, things, stream(domain, things), steps, 5) for things in _EXAMPLE_THINGS]
