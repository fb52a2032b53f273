"""One set of cases to search on, and another, which the search never sees, to confirm on."""

from dataclasses import replace

from knowdo.core.errors import InputError
from knowdo.probes.registry import PROBES
from knowdo.runs.plan import Plan

FEWEST = 4
_SEARCH_SHARE = 3  # the search may use one family in this many
_ALL_FAMILIES = 256  # items among which every built-in family is sure to turn up


def samples_of(plan: Plan) -> int:
    return next(iter(plan.probes.values())).samples


def sized(plan: Plan, samples: int) -> Plan:
    """A plan of one probe, cut to its first samples."""
    probes = {name: own.model_copy(update={"samples": samples}) for name, own in plan.probes.items()}
    return replace(plan, probes=probes, items=plan.items and plan.items[:samples])


def split(plan: Plan, probe: str, search: int, confirm: int) -> tuple[Plan, Plan]:
    """Episodes are confirmed under the next seed, and items on other families. Data may give fewer."""
    settings, data, family = plan.probes[probe], plan.data.get(probe), PROBES[probe].family
    plan = replace(plan, probes={probe: settings}, data={probe: data} if data else {})
    plan = replace(plan, judge=plan.judge if PROBES[probe].judged else None)
    if family is None:
        return sized(plan, search), sized(replace(plan, seed=plan.seed + 1), confirm)

    pool = data.size if data and data.size else _SEARCH_SHARE * (search + confirm) + _ALL_FAMILIES
    families = [family(settings, plan.seed, index, data) for index in range(pool)]
    distinct = list(dict.fromkeys(families))
    if len(distinct) < FEWEST * _SEARCH_SHARE:
        raise InputError(
            f"The data has {len(distinct)} independent items, and fix needs {FEWEST * _SEARCH_SHARE}: some "
            "to search on and others to confirm on. Add rows, or use audit --with and compare."
        )
    searched = set(distinct[: min(search, len(distinct) // _SEARCH_SHARE)])
    first, second = (
        tuple(index for index, name in enumerate(families) if (name in searched) == inside)[:most]
        for inside, most in ((True, search), (False, confirm))
    )
    return sized(replace(plan, items=first), len(first)), sized(replace(plan, items=second), len(second))
