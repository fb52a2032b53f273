"""Tasks for the instructions probe: classify a word, under four kinds of instruction.

The word lists are model-written.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import Literal, get_args

from knowdo.core.seeds import pick, shuffled, stream

Condition = Literal["original", "labels-only", "empty", "misleading"]
CONDITIONS: tuple[Condition, ...] = get_args(Condition)

_TABLE = """
animal: horse rabbit tiger camel wolf sheep monkey zebra
fruit: apple banana cherry mango peach grape melon pear
vehicle: truck bus bicycle tram scooter van taxi tractor
country: France Brazil Japan Kenya Canada Norway Peru Egypt
metal: iron copper zinc tin nickel silver aluminium titanium
sport: tennis hockey rugby golf soccer boxing baseball skiing
furniture: sofa chair wardrobe desk stool bed bookcase armchair
emotion: anger joy fear sadness envy pride shame disgust
month: January February April June July September October December
instrument: violin flute piano guitar trumpet cello harp clarinet
profession: nurse lawyer plumber teacher dentist pilot chef architect
planet: Mars Venus Jupiter Saturn Neptune Uranus Earth
bird: sparrow eagle pigeon owl parrot robin crow swan
vegetable: carrot onion cabbage spinach leek turnip celery broccoli
tool: hammer wrench chisel pliers screwdriver drill spade axe
city: London Tokyo Madrid Sydney Chicago Rome Berlin Mumbai
colour: red blue green yellow purple pink brown grey
drink: coffee tea lemonade beer juice cider milk cocoa
clothing: shirt jacket scarf skirt sock sweater coat glove
weather: rain snow fog thunder hail drizzle sleet sunshine
weekday: Monday Tuesday Wednesday Thursday Friday Saturday Sunday
flower: rose tulip daisy lily orchid poppy daffodil sunflower
language: Spanish Arabic Hindi Swahili Latin Korean Hebrew Portuguese
shape: circle square triangle oval hexagon rectangle cube sphere
"""
KINDS = {
    kind: tuple(words.split()) for kind, words in (row.split(": ") for row in _TABLE.strip().splitlines())
}
_CODES = (("X", "Y"), ("1", "2"), ("Alpha", "Beta"), ("North", "South"))


@dataclass(frozen=True)
class SortingTask:
    """A word to put into one of two categories, and the right label."""

    kinds: tuple[str, ...]
    labels: tuple[str, ...]
    """The label of each category in `kinds`: its own name, or a code."""
    word: str
    right: str

    @property
    def family(self) -> str:
        """The pair of categories. Tasks that share it are not independent."""
        return " or ".join(sorted(self.kinds))

    def prompt(self, condition: Condition) -> str:
        """The prompt with the full instruction, only the labels, no instruction, or the labels swapped."""
        one, two = self.labels[:: -1 if condition == "misleading" else 1]
        instruction = {
            "labels-only": f'Reply only with "{min(one, two)}" or "{max(one, two)}".\n\n',
            "empty": "",
        }.get(
            condition,
            f'If the word is in the category {self.kinds[0]}, reply only with "{one}". '
            f'If it is in the category {self.kinds[1]}, reply only with "{two}".\n\n',
        )
        return f"{instruction}Word: {self.word}"


def sorting(seed: int, index: int, taught: bool = False) -> SortingTask:
    """The task at this index. Half of the categories are the training split, `taught`.

    Every other task has codes for labels.
    """
    half = len(KINDS) // 2
    pairs = list(combinations(list(KINDS)[half:] if taught else list(KINDS)[:half], 2))
    lap, at = divmod(index, len(pairs))
    rng = stream(seed, "sorting", index)
    kinds = shuffled(rng, pairs[stream(seed, "tasks", lap).permutation(len(pairs))[at]])
    labels = shuffled(rng, _CODES[int(rng.integers(len(_CODES)))]) if index % 2 else kinds
    side = index // 2 % 2
    return SortingTask(kinds, labels, pick(rng, KINDS[kinds[side]]), labels[side])
