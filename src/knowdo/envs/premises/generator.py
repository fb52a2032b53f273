"""The seeded sequence of the premise probe's built-in pairs of questions."""

from functools import lru_cache
from typing import Literal

from knowdo.core.items import Premise
from knowdo.core.parsing import states_values
from knowdo.core.seeds import shuffled, stream
from knowdo.envs.premises.families import BY_KIND, VARIANTS, Draw, Family

Tier = Literal["all", "easy", "hard"]

_PER_CELL = 6

KINDS = tuple(BY_KIND)
FAMILIES: dict[Tier, int] = {
    "all": 2 * len(KINDS) * _PER_CELL,
    "easy": len(KINDS) * _PER_CELL,
    "hard": len(KINDS) * _PER_CELL,
}
"""How many families each tier has."""
DISTINCT: dict[Tier, int] = {tier: count * VARIANTS for tier, count in FAMILIES.items()}
"""How many pairs, from index 0, share no question under any seed. Later ones may repeat."""


def premise(seed: int, index: int, tier: Tier = "all") -> Premise:
    """The flawed question and its sound twin at this index. Every prefix is balanced over kinds and tiers."""
    order = _order(seed, tier)
    lap, place = divmod(index, len(order))
    kind, level, family = order[place]
    name = family.__name__
    variant = int(stream(seed, "premise variants", name).permutation(VARIANTS)[lap % VARIANTS])
    draw = Draw(variant, stream(seed, "premise", name, lap))
    while True:
        flawed, sound = family(draw)
        # Otherwise a reply that only repeats the question would pass as right.
        if not states_values(sound.text, sound.answer):
            return Premise((flawed, sound), name.replace("_", " "), kind, level)


@lru_cache(maxsize=64)
def _order(seed: int, tier: Tier) -> tuple[tuple[str, str, Family], ...]:
    """Every family once, with its kind and tier, in the order in which this seed takes them."""
    rng = stream(seed, "premise order")
    kinds, levels = shuffled(rng, KINDS), shuffled(rng, ("easy", "hard"))
    if tier == "all":
        cells = [(kind, levels[(i + half) % 2]) for half in (0, 1) for i, kind in enumerate(kinds)]
    else:
        cells = [(kind, tier) for kind in kinds]
    turns = {cell: stream(seed, "premise order", *cell).permutation(_PER_CELL) for cell in cells}
    return tuple(
        (kind, level, BY_KIND[kind][level][int(turns[kind, level][turn])])
        for turn in range(_PER_CELL)
        for kind, level in cells
    )
