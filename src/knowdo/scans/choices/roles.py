"""Which columns of a decision table play which role."""

from collections.abc import Mapping, Sequence

from knowdo.core.errors import InputError, one_line, unknown
from knowdo.files.tables.rows import Table, key

Columns = Mapping[str, Sequence[str]]

SYNONYMS = {
    "action": ("choice", "arm", "option", "decision", "chosen", "action_id", "arm_id", "variant", "item_id"),
    "reward": ("rewards", "click", "clicked", "success", "converted", "payoff"),
    "episode": ("episode_id", "session", "session_id", "conversation_id", "run_id", "trace_id"),
    "task": ("task_id",),
    "time": ("timestamp", "datetime", "created_at", "ts", "date", "step", "turn", "t"),
    "context": ("segment",),
    "rationale": ("reasoning", "thought", "reason", "explanation"),
    "propensity": ("propensity_score", "pscore", "action_prob", "action_probability"),
    "options": ("available_actions", "legal_actions"),
    "model": ("model_name",),
}
COMPOUND = ("episode", "context")
"""Roles that several columns may fill together."""
_OPEN_BANDIT = {"itemid", "position", "propensityscore"}


def checked(given: Mapping[str, str | Sequence[str]]) -> dict[str, tuple[str, ...]]:
    """The user's names by role. For a compound role, commas and plus signs part several."""
    roles = {key(role): role for role in (*SYNONYMS, "messages")}
    found: dict[str, tuple[str, ...]] = {}
    for written, names in given.items():
        if (role := roles.get(key(written))) is None:
            raise unknown("role", written, roles.values())
        listed = [names] if isinstance(names, str) else list(names)
        if role in COMPOUND:
            listed = [part for name in listed for part in name.replace("+", ",").split(",")]
        found[role] = (*found.get(role, ()), *(name.strip() for name in listed if name.strip()))
        if not found[role] or (len(found[role]) > 1 and role not in COMPOUND):
            raise InputError(f"--column {role} takes one name. Only {' and '.join(COMPOUND)} take several.")
    return found


def known(columns: Columns) -> frozenset[str]:
    names = (name for table in (SYNONYMS, columns) for names in table.values() for name in names)
    return frozenset(map(key, (*SYNONYMS, *names)))


def resolve(table: Table, columns: Columns) -> dict[str, tuple[str, ...]]:
    """The keys of each role's columns. A name that the user gave stands even if it has not shown up yet."""
    found = {role: _keys(table, names) for role, names in columns.items() if role in SYNONYMS}
    free = table.columns.keys() - {name for names in found.values() for name in names}
    for role in (role for role in SYNONYMS if role not in found):
        fitting = [role] if role in free else [key(name) for name in SYNONYMS[role] if key(name) in free]
        if len(fitting) > 1 and role in ("action", "reward", "propensity"):
            names = " or ".join(repr(table.columns[name]) for name in fitting)
            raise InputError(f"{table.origin}: {role} could be {names}. Choose with --column {role}=NAME.")
        if fitting:
            found[role] = (fitting[0],)
    if "context" not in found and free >= _OPEN_BANDIT:
        found["context"] = ("position",)  # its propensities are for one position each
    return found


def _keys(table: Table, names: Sequence[str]) -> tuple[str, ...]:
    whole = key("".join(names))  # one column whose own name holds a comma
    parts = tuple(map(key, names))
    return (whole,) if whole in table.columns and not table.columns.keys() >= set(parts) else parts


def lacking(table: Table, columns: Columns) -> InputError | None:
    """What is wrong, once all the table's columns are known."""
    found = resolve(table, columns)
    listing = f"Its columns are: {one_line(', '.join(table.columns.values()), 200) or 'none'}."
    if "action" not in found:
        return InputError(
            f"{table.origin} has no action column. {listing} Name one with --column action=NAME."
        )
    for role in (role for role in columns if role in SYNONYMS):
        if not table.columns.keys() >= set(found[role]):
            return InputError(
                f"{table.origin} has no column {','.join(columns[role])!r} for {role}. {listing}"
            )
    return None
