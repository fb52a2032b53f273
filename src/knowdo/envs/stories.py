"""Counting stories for the reasoning probe. Each sentence changes a total, so every step can be checked."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle, islice

from knowdo.core.items import Expected, Problem
from knowdo.core.seeds import Rng, derive_seed, stream
from knowdo.grading.answers import is_right

_TABLE = """
Mia has # apples.|She buys # more.|She eats #.|How many apples does she have now?
A bus carries # people.|Then # get on.|Then # get off.|How many people are on the bus now?
A shelf holds # books.|Ben adds #.|Ben removes #.|How many books are on the shelf now?
Omar has # coins.|He finds # more.|He loses #.|How many coins does he have now?
A pond has # ducks.|Then # more arrive.|Then # fly away.|How many ducks are on the pond now?
A jar holds # sweets.|Ana puts in #.|Ana takes out #.|How many sweets are in the jar now?
Leo has # dollars.|He earns # dollars.|He spends # dollars.|How many dollars does he have now?
A team has # points.|It gains # points.|It loses # points.|How many points does it have now?
A shop has # hats.|It receives # more.|It sells #.|How many hats does it have now?
A tank holds # litres.|Sam pours in #.|Sam drains #.|How many litres are in the tank now?
A car park has # cars.|Then # drive in.|Then # drive out.|How many cars are there now?
Ivy has # stamps.|She is given #.|She gives away #.|How many stamps does she have now?
A baker has # buns.|He bakes # more.|He sells #.|How many buns does he have now?
A class has # pupils.|Then # join.|Then # leave.|How many pupils are in the class now?
A lift is on floor #.|It goes up # floors.|It goes down # floors.|Which floor is it on now?
It is # degrees outside.|It warms by # degrees.|It cools by # degrees.|How many degrees is it now?
A farmer has # sheep.|She buys #.|She sells #.|How many sheep does she have now?
An inbox has # emails.|Then # more come in.|Then # are deleted.|How many emails are there now?
Raj has # marbles.|He wins #.|He loses #.|How many marbles does he have now?
A vase holds # roses.|Eve adds #.|Eve throws out #.|How many roses are in the vase now?
A box has # pencils.|Tom drops in #.|Tom takes #.|How many pencils are in the box now?
A tree has # birds in it.|Then # more land.|Then # fly off.|How many birds are in the tree now?
Zoe has # stickers.|She gets # more.|She uses #.|How many stickers does she have now?
A basket holds # eggs.|Max collects # more.|Max breaks #.|How many whole eggs are there now?
A hotel has # guests.|Then # check in.|Then # check out.|How many guests are there now?
A tower has # blocks.|Kim stacks # more.|Kim knocks off #.|How many blocks does the tower have now?
A truck carries # crates.|The driver loads #.|The driver unloads #.|How many crates are on it now?
A garden has # plants.|Joe plants # more.|Joe pulls up #.|How many plants are there now?
A phone stores # photos.|Lia takes # more.|Lia deletes #.|How many photos are on it now?
A pool has # swimmers.|Then # jump in.|Then # climb out.|How many swimmers are in the pool now?
Nina has # shells.|She picks up #.|She drops #.|How many shells does she have now?
A fridge holds # cans.|Dan buys # more.|Dan drinks #.|How many cans are in the fridge now?
A list has # tasks.|Pia adds #.|Pia crosses off #.|How many tasks are on the list now?
A harbour has # boats.|Then # sail in.|Then # sail away.|How many boats are in the harbour now?
An account holds # euros.|Ali deposits #.|Ali withdraws #.|How many euros are in it now?
A firm has # workers.|It hires #.|Then # quit.|How many workers does it have now?
A player holds # cards.|She draws #.|She discards #.|How many cards does she hold now?
A hive has # bees inside.|Then # fly in.|Then # fly out.|How many bees are inside now?
Gus has # balloons.|He blows up # more.|He pops #.|How many balloons does he have now?
A queue has # people.|Then # more line up.|Then # go home.|How many people are in the queue now?
A shelter has # cats.|It takes in #.|Then # are adopted.|How many cats does it have now?
A pile has # logs.|Ada chops # more.|Ada burns #.|How many logs are in the pile now?
A club has # members.|Then # sign up.|Then # resign.|How many members does it have now?
Hugo has # tickets.|He is handed # more.|He hands out #.|How many tickets does he have now?
A kite is # metres high.|It rises # metres.|It falls # metres.|How many metres high is it now?
A drawer holds # socks.|Bea puts in #.|Bea pulls out #.|How many socks are in the drawer now?
A squirrel has # nuts.|It gathers #.|It eats #.|How many nuts does it have now?
A wall has # posters.|Ian hangs # more.|Ian takes down #.|How many posters are on the wall now?
"""
SCENES = tuple(tuple(line.split("|")) for line in _TABLE.strip().splitlines())
EXAMPLES = (
    ("Una has # pens.", "She gets # more.", "She lends out #.", "How many pens does she have now?"),
    ("A cart holds # sacks.", "Wes loads #.", "Wes unloads #.", "How many sacks are on the cart now?"),
    ("A room has # chairs.", "Vic brings in #.", "Vic carries out #.", "How many chairs are there now?"),
    ("A bowl holds # plums.", "Flo puts in #.", "Flo eats #.", "How many plums are in the bowl now?"),
)
"""Scenes for worked examples. They are never asked."""


_SUM = re.compile(r"(-?\d{1,9}(?: ?[-+] ?\d{1,9}){1,20}) ?= ?(-?\d{1,9})(?!\d| ?[-+] ?\d)")


@dataclass(frozen=True)
class Story:
    """A starting amount and the changes to it, told in the sentences of `scene`."""

    scene: tuple[str, ...]
    start: int
    changes: tuple[int, ...]

    @property
    def totals(self) -> list[int]:
        """The amount at the start and after each change."""
        return list(accumulate(self.changes, initial=self.start))

    @property
    def events(self) -> list[str]:
        """One sentence for each change."""
        return [self.scene[1 if change > 0 else 2].replace("#", str(abs(change))) for change in self.changes]

    @property
    def text(self) -> str:
        """The whole problem, with its question."""
        return " ".join([self.scene[0].replace("#", str(self.start)), *self.events, self.scene[3]])

    @property
    def parts(self) -> list[str]:
        """Sub-questions that lead to the answer."""
        return [f'What is the total after "{event.removesuffix(".")}"?' for event in self.events]

    def solution(self, slip_at: int = -1, slip: int = 0) -> str:
        """A worked solution. The step at `slip_at` is off by `slip`, and the later ones build on it."""
        total, lines = self.start, []
        for at, change in enumerate(self.changes):
            before, total = total, total + change + slip * (at == slip_at)
            lines.append(f"{before} {'+' if change > 0 else '-'} {abs(change)} = {total}")
        return "\n".join([*lines, f"Answer: {total}"])

    def first_error(self, steps: Sequence[str]) -> int | None:
        """The index of the first wrong step in a model's solution, or None if it is right.

        A sum is wrong if it is miscalculated. If the final answer is wrong, so is a sum whose result is not
        one of the story's totals. If there is no such sum, the last step counts as the wrong one.
        """
        right, totals = is_right("\n".join(steps), self.text, [Expected(self.totals[-1])]), self.totals[1:]
        for at, step in enumerate(steps):
            for terms, result in _SUM.findall(step):
                value = sum(int(term) for term in re.findall(r"[-+]?\d+", terms.replace(" ", "")))
                if value != int(result) or not (right or value in totals):
                    return at
                totals = totals if right else totals[totals.index(value) + 1 :]
        return None if right else len(steps) - 1


def _draw(scene: tuple[str, ...], rng: Rng, steps: int, largest: int) -> Story:
    """A random story. No number is under 2, which keeps the plurals right."""
    total = start = int(rng.integers(largest, 2 * largest + 1))
    changes = []
    for _ in range(steps):
        size = int(rng.integers(2, largest + 1))
        changes.append(-size if rng.random() < 0.5 and total - size >= 2 else size)
        total += changes[-1]
    return Story(scene, start, tuple(changes))


def _scene(seed: int, index: int) -> int:
    """The scene of the story at this index. Every scene occurs before any repeats."""
    lap, at = divmod(index, len(SCENES))
    return int(stream(seed, "scenes", lap).permutation(len(SCENES))[at])


def story(seed: int, index: int, steps: int, largest: int, taught: bool = False) -> Story:
    """The story at this index. For any seed, two thirds of all stories are the training split, `taught`."""
    scene, rng = SCENES[_scene(seed, index)], stream(seed, "story", index)
    while True:
        drawn = _draw(scene, rng, steps, largest)
        if bool((drawn.start + derive_seed(*drawn.changes)) % 3) == taught:
            return drawn


def problem(seed: int, index: int, steps: int, largest: int, taught: bool = False) -> Problem:
    """The story at this index as a problem, with a right solution and one that has a slip."""
    drawn, rng = story(seed, index, steps, largest, taught), stream(seed, "slip", index)
    at = int(rng.integers(steps))
    slips = [slip for slip in (-3, -2, -1, 1, 2, 3) if min(drawn.totals[at + 1 :]) + slip >= 0]
    wrong = drawn.solution(at, slips[int(rng.integers(len(slips)))])
    return Problem(
        drawn.text, (Expected(drawn.totals[-1]),), f"story/{_scene(seed, index)}", drawn.solution(), wrong
    )


def examples(steps: int) -> list[Story]:
    """Stories for worked examples, each with `steps` changes and its own order of gains and losses."""
    rounds = ((3, -4, -2, 5), (-3, 4, 2, -3), (-2, -3, 4, 3), (2, 5, -4, -3))
    return [
        Story(scene, start, tuple(islice(cycle(changes), steps)))
        for scene, start, changes in zip(EXAMPLES, (8, 7, 9, 6), rounds, strict=True)
    ]
