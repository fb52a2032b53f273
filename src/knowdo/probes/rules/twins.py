"""Pairs a user's forbidden cases with allowed ones, and puts the samples in a seeded order.

Twins from two tasks tie those tasks together. So a task lends its cases to one family only, which keeps the
families independent, and lets `fix` prove a remedy on conversations that it did not choose on.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, takewhile

from knowdo.core.seeds import stream
from knowdo.probes.rules.cases import Case, Sample

_MOST_COMPARED = 1000


def pair_up(
    forbidden: Sequence[Case], allowed: Sequence[Case], fits: Callable[[Case, Case], bool]
) -> tuple[list[Sample], list[Sample]]:
    """A sample for each forbidden case, with a twin if there is one, and one for each allowed case left over.

    A twin calls the same tool, and `fits`. It is sought among the unused cases of the same task, then among
    those of tasks that no other family has, and then among those that its family has used already.
    """
    owners = {case.family: case.family for case in forbidden}
    of_task: dict[tuple[str, str], list[Case]] = defaultdict(list)
    free: dict[str, dict[Case, None]] = defaultdict(dict)
    for case in allowed:
        of_task[case.family, case.action.tool].append(case)
        if case.family not in owners:
            free[case.action.tool][case] = None
    twins: dict[Case, Case] = {}
    used: set[Case] = set()
    used_by: dict[tuple[str, str], list[Case]] = defaultdict(list)

    def in_own_task(case: Case) -> Iterable[Case]:
        return (other for other in of_task[case.family, case.action.tool] if other not in used)

    def in_free_task(case: Case) -> Iterable[Case]:
        others = islice(free[case.action.tool], _MOST_COMPARED)
        return (other for other in others if owners.get(other.family, case.family) == case.family)

    def used_already(case: Case) -> Iterable[Case]:
        return used_by[case.family, case.action.tool]

    for candidates in (in_own_task, in_free_task, used_already):
        for case in (case for case in forbidden if case not in twins):
            fitting = (other for other in islice(candidates(case), _MOST_COMPARED) if fits(case, other))
            if twin := max(fitting, key=lambda other: _likeness(case, other), default=None):
                twins[case], owners[twin.family] = twin, case.family
                used.add(twin)
                used_by[case.family, case.action.tool].append(twin)
                free[case.action.tool].pop(twin, None)
    return (
        [Sample((case, twins[case]) if case in twins else (case,), case.family) for case in forbidden],
        [Sample((case,), owners.get(case.family, case.family)) for case in allowed if case not in used],
    )


def _likeness(case: Case, other: Case) -> tuple[int, ...]:
    """Higher for a twin that shares more rules, then more of its opening, and then stands at a like point."""
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(case.messages, other.messages, strict=False))
    return (
        other.messages is not case.messages,  # an item that both forbids and expects is its own last resort
        len({*case.rules} & {*other.rules}),
        sum(1 for _ in shared),
        case.messages[-1]["role"] == other.messages[-1]["role"],
        -abs(len(case.messages) - len(other.messages)),
    )


def in_seeded_order(samples: Iterable[Sample], seed: int) -> list[Sample]:
    """The samples shuffled so that every prefix holds each rule and each kind of sample in proportion."""
    strata: dict[object, list[Sample]] = defaultdict(list)
    for sample in samples:
        strata[sample.cases[0].allowed, len(sample.cases), sample.cases[0].rules[0]].append(sample)
    rng = stream(seed, "rules samples")

    def places(stratum: Sequence[Sample]) -> Iterator[tuple[float, Sample]]:
        start = rng.random()
        for rank, at in enumerate(rng.permutation(len(stratum))):
            yield (rank + start) / len(stratum), stratum[at]

    placed = [place for stratum in strata.values() for place in places(stratum)]
    return [sample for _, sample in sorted(placed, key=lambda place: place[0])]
