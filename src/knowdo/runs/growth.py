"""Letting a stored run grow: by samples, by probes and by room to answer."""

from copy import deepcopy
from pathlib import Path

from knowdo.core.calls import Json
from knowdo.probes.registry import PROBES
from knowdo.runs.resume import as_stored, insist
from knowdo.runs.store import Store

_LIMITS = ("max_tokens", "judge_tokens")


def check_growth(store: Store, wanted: Json, folder: Path) -> list[str]:
    """Insist that `wanted` is the stored plan, or a larger one. Returns the probes to grade again.

    Those are the probes with more room, or with a newer grader. They are played again from their stored
    calls, so only the replies that were cut are paid for.
    """
    if store.is_empty():
        return []
    wanted, grown, regraded = as_stored(wanted), deepcopy(store.get("plan") or {}), []
    for name, new in wanted["probes"].items():
        old = grown.setdefault("probes", {}).setdefault(name, new)
        if old is new and name in (wanted["data"] or {}):
            grown["data"] = {**(grown.get("data") or {}), name: wanted["data"][name]}
        # A setting that is newer than the run had its default there.
        old |= {
            k: v
            for k, v in as_stored(PROBES[name].settings.model_construct().model_dump()).items()
            if k not in old
        }
        changes = {limit: new[limit] for limit in _LIMITS if _is_more(old.get(limit), new.get(limit))}
        if (PROBES[name].prompts_since or new["version"]) <= old["version"] < new["version"]:
            changes["version"] = new["version"]
        regraded += [name] if changes else []
        old |= changes | {"samples": max(old["samples"], new["samples"])}
    insist(grown, wanted, folder)
    return regraded


def _is_more(old: int | None, new: int | None) -> bool:
    """An unset limit follows the model's needs, so it may be changed to a number, and the reverse."""
    return old != new and (old is None or new is None or new > old)
