"""Letting a stored run grow: by samples, by probes and by room to answer."""

from copy import deepcopy
from pathlib import Path

from knowdo.probes.registry import PROBES
from knowdo.runs.cast import AGENT, JUDGE, Cast
from knowdo.runs.plan import Plan
from knowdo.runs.resume import as_stored, insist
from knowdo.runs.room import stored_room
from knowdo.runs.store import Store

_LIMITS = {"max_tokens": AGENT, "judge_tokens": JUDGE}


def check_growth(store: Store, plan: Plan, cast: Cast, folder: Path) -> list[str]:
    """Insist that the plan is the stored one, or a larger one. Returns the probes to grade again.

    Those are the probes with more room, or with a newer grader. They are played again from their stored
    calls, so only the replies that were cut are paid for.
    """
    if store.is_empty():
        return []
    # What each limit comes to where it is unset. A function takes none.
    unset = {
        limit: stored_room(store, role).get("tokens") or cast.subject(role, named).default_max_tokens
        for limit, role in _LIMITS.items()
        if (named := plan.roles.get(role))
    }
    wanted, grown, regraded = as_stored(plan.stored()), deepcopy(store.get("plan") or {}), []
    for name, new in wanted["probes"].items():
        probe, old = PROBES[name], grown.setdefault("probes", {}).setdefault(name, new)
        if old is new and name in (wanted["data"] or {}):
            grown["data"] = {**(grown.get("data") or {}), name: wanted["data"][name]}
        # A setting that is newer than the run had its default there.
        old |= as_stored(probe.settings.model_construct().model_dump()) | old
        changes = {k: new[k] for k in _LIMITS if _is_more(old.get(k), new.get(k), unset.get(k))}
        if (probe.prompts_since or new["version"]) <= old["version"] < new["version"]:
            changes["version"] = new["version"]
        regraded += [name] if changes else []
        old |= changes | {"samples": max(old["samples"], new["samples"])}
    insist(grown, wanted, folder)
    return regraded


def _is_more(old: int | None, new: int | None, unset: int | None) -> bool:
    before, after = old or unset, new or unset
    return old != new and (before is None or after is None or after >= before)
