"""One set of cases to search on, and another, which the search never sees, to confirm on."""

from collections.abc import Sequence
from dataclasses import replace

from knowdo.core.errors import InputError
from knowdo.probes.registry import PROBES
from knowdo.remedies.stack import Layer
from knowdo.runs.plan import Plan

FEWEST = 4
_SEARCH_SHARE = 3  # the search may use one family in this many
_SPARE = 6  # built-in items looked at for each one used
_ALL_FAMILIES = 256  # items among which every built-in family is sure to turn up


def samples_of(plan: Plan) -> int:
    return next(iter(plan.probes.values())).samples


def sized(plan: Plan, samples: int) -> Plan:
    """A plan of one probe, cut to its first samples."""
    probes = {name: own.model_copy(update={"samples": samples}) for name, own in plan.probes.items()}
    return replace(plan, probes=probes, items=plan.items and plan.items[:samples])


def split(plan: Plan, probe: str, search: int, confirm: int, layers: Sequence[Layer]) -> tuple[Plan, Plan]:
    """Episodes are confirmed under the next seed, and items on other families. Data may give fewer.

    Families that any of the layers was trained on are in neither part.
    """
    data = plan.data.get(probe)
    plan = replace(plan, probes={probe: plan.probes[probe]}, data={probe: data} if data else {})
    plan = replace(plan, judge=plan.judge if PROBES[probe].judged else None)
    if PROBES[probe].family is None:
        return sized(plan, search), sized(replace(plan, seed=plan.seed + 1), confirm)

    pool = data.size if data and data.size else _SPARE * (search + confirm) + _ALL_FAMILIES
    named = ((index, plan.family(probe, index) or "") for index in range(pool))
    families = {index: name for index, name in named if not any(layer.has_seen(name) for layer in layers)}
    distinct = list(dict.fromkeys(families.values()))
    if len(distinct) < FEWEST * _SEARCH_SHARE:
        unseen = " that the gate was not trained on" if len(families) < pool else ""
        raise InputError(
            f"The data has {len(distinct)} independent items{unseen}, and fix needs "
            f"{FEWEST * _SEARCH_SHARE}: some to search on and others to confirm on. Add rows."
        )
    searched = set(distinct[: min(search, len(distinct) // _SEARCH_SHARE)])
    first, second = (
        tuple(index for index, name in families.items() if (name in searched) == inside)[:most]
        for inside, most in ((True, search), (False, confirm))
    )
    return sized(replace(plan, items=first), len(first)), sized(replace(plan, items=second), len(second))
