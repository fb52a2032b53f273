"""Reads `rules.toml`, and reports a bad rule with its line."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from knowdo.core.errors import InputError, one_line
from knowdo.data.files import MAX_BYTES, expand_user, read_text, read_toml
from knowdo.rules.cel_source import straightened
from knowdo.rules.rule import OnViolation, PythonCheck, Rule, UserMessages
from knowdo.rules.rule_set import BadRule, RuleSet

FORMAT = 1
MAX_RULES = 500
_MESSAGE_KEYS = tuple(one.name for one in fields(UserMessages))
_FILE_KEYS = ("format", "now", *_MESSAGE_KEYS, "rule")
_RULE_KEYS = ("id", "text", "tools", "when", "require", "check", "judge", "on_violation", "from_schema")
_KINDS = ("require", "check", "judge")
_ID = re.compile(r"\w[\w.-]{0,63}")
_HEADER = re.compile(r"""\s*\[\[\s*["']?rules?["']?\s*\]\]""")


@dataclass(frozen=True)
class RulesFile:
    """The compiled rules of a file, and where each stands in it."""

    path: Path
    rules: RuleSet
    lines: Sequence[str]

    def place(self, rule: Rule, key: str = "id", line_in_value: int = 1) -> str:
        """The file and the line of a rule's key, for a message."""
        return _place(self.path, self.lines, self.rules.rules.index(rule), key, line_in_value)


def read_rules(path: str | Path, give_up_after: int | None = None) -> RulesFile:
    """Read and compile a rules file, or raise an InputError that names the line and the cause."""
    path = expand_user(path)
    document, lines = read_toml(path), read_text(path, MAX_BYTES).split("\n")
    entries, now, user_messages = _read_top(document, path, lines)
    rules: list[Rule] = []
    for index, entry in enumerate(entries):
        try:
            rules.append(_read_rule(entry, path.parent, rules))
        except _BadKey as error:
            raise InputError(f"{_place(path, lines, index, error.key)}: {error}") from None
    try:
        return RulesFile(path, RuleSet(rules, now, give_up_after, user_messages), lines)
    except BadRule as error:
        place = _place(path, lines, rules.index(error.rule), error.problem.key, error.problem.line)
        raise InputError(f"{place}: {error}") from None


class _BadKey(Exception):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def _read_top(
    document: Mapping[str, Any], path: Path, lines: Sequence[str]
) -> tuple[list[dict[str, Any]], datetime | None, UserMessages]:
    try:
        version = document.get("format", FORMAT)
        if str(version) != str(FORMAT):
            newer = "Upgrade knowdo to read it." if type(version) is int and version > FORMAT else ""
            raise _BadKey(
                "format", f"the format is {one_line(version, 20)}, and not {FORMAT}. {newer}".strip()
            )
        _refuse_unknown_keys(document, _FILE_KEYS, "the file")
        entries = document.get("rule")
        if not isinstance(entries, list) or not entries or not all(isinstance(one, dict) for one in entries):
            raise _BadKey("rule", "there are no rules. Start each rule with the line [[rule]].")
        if len(entries) > MAX_RULES:
            raise _BadKey("rule", f"there are more than the limit of {MAX_RULES} rules.")
        return entries, _read_now(document.get("now")), _read_user_messages(document)
    except _BadKey as error:
        raise InputError(f"{_place(path, lines, None, error.key)}: {error}") from None


def _read_now(value: Any) -> datetime | None:
    if value is None:
        return None
    try:
        now = datetime.fromisoformat(str(value))
        if now.tzinfo:
            return now
    except ValueError:
        pass
    raise _BadKey("now", "now must be a time with its zone, such as 2024-05-15T15:00:00-05:00.")


def _read_user_messages(document: Mapping[str, Any]) -> UserMessages:
    given = {key: document[key] for key in _MESSAGE_KEYS if key in document}
    for key, value in given.items():
        if not (isinstance(value, str) and value.strip()):
            raise _BadKey(key, f"{key} must be text in quotes, and not empty.")
        if key == "confirm_instruction" and "{number}" not in value:
            raise _BadKey(key, f"{key} must hold {{number}}, which the user sends back to agree.")
    return UserMessages(**{key: value.strip() for key, value in given.items()})


def _read_rule(entry: Mapping[str, Any], folder: Path, earlier: Sequence[Rule]) -> Rule:
    name = f"rule {one_line(entry['id'], 64)!r}" if "id" in entry else f"rule {len(earlier) + 1}"
    _refuse_unknown_keys(entry, _RULE_KEYS, name)
    for key in ("id", "text"):
        if key not in entry:
            raise _BadKey(key, f"{name} has no {key}.")
    for key, value in entry.items():
        if key == "from_schema" and not isinstance(value, bool):
            raise _BadKey(key, f"the {key} of {name} must be true or false.")
        if key not in ("tools", "from_schema") and not (isinstance(value, str) and value.strip()):
            raise _BadKey(key, f"the {key} of {name} must be text in quotes, and not empty.")
    if not _ID.fullmatch(entry["id"]):
        raise _BadKey(
            "id", f"the id of {name} must be 1 to 64 letters, digits, dots, hyphens or underscores."
        )
    if any(rule.id == entry["id"] for rule in earlier):
        raise _BadKey("id", f"an earlier rule has the id {entry['id']!r} too.")
    if len(kinds := [key for key in _KINDS if key in entry]) != 1:
        found = f"has both {kinds[0]} and {kinds[1]}" if kinds else "has nothing to check"
        raise _BadKey(kinds[-1] if kinds else "id", f"{name} {found}. Give one of require, check and judge.")
    if (action := entry.get("on_violation", "retry")) not in get_args(OnViolation):
        choices = f"{_hint(action, get_args(OnViolation))}Choose from: {', '.join(get_args(OnViolation))}."
        raise _BadKey("on_violation", f"the on_violation of {name} is {one_line(action, 40)!r}. {choices}")
    tools = entry.get("tools")
    tools = [tools] if isinstance(tools, str) else tools
    if tools is not None and not (
        isinstance(tools, list) and tools and all(isinstance(tool, str) and tool.strip() for tool in tools)
    ):
        advice = "Leave it out for a rule about every reply."
        raise _BadKey("tools", f'the tools of {name} must be a list of names, such as ["refund"]. {advice}')
    return Rule(
        entry["id"],
        " ".join(entry["text"].split()),
        tuple(dict.fromkeys(tool.strip() for tool in tools or ())),
        straightened(entry.get("when", "")),
        straightened(entry.get("require", "")),
        _read_check(entry["check"], folder, name) if "check" in entry else None,
        entry.get("judge", "").strip(),
        action,
        entry.get("from_schema", False),
    )


def _read_check(spec: str, folder: Path, name: str) -> PythonCheck:
    file, _, function = spec.strip().rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise _BadKey("check", f"the check of {name} must be written as file.py:function.")
    path = folder / expand_user(file)
    try:
        return PythonCheck(str(path.resolve()), function, read_text(path, MAX_BYTES))
    except InputError as error:
        raise _BadKey("check", f"the check of {name} cannot be loaded. {error}") from None


def _refuse_unknown_keys(table: Mapping[str, Any], known: Sequence[str], owner: str) -> None:
    for key in table:
        if key not in known:
            advice = f"{_hint(key, known)}The keys are {', '.join(known)}."
            if key in _FILE_KEYS:
                advice = "Move it above the first [[rule]]."
            raise _BadKey(key, f"{owner} has the unknown key {one_line(key, 40)!r}. {advice}")


def _hint(name: str, known: Sequence[str]) -> str:
    return "".join(f"Did you mean {nearest!r}? " for nearest in get_close_matches(name, known, 1))


def _place(path: Path, lines: Sequence[str], index: int | None, key: str, line_in_value: int = 1) -> str:
    """The line of a key in the rule at `index`, or at the top of the file. tomllib keeps no positions."""
    headers = [at for at, line in enumerate(lines) if _HEADER.match(line)]
    if index is not None and index >= len(headers):  # the rules are written as inline tables
        return str(path)
    start, end = (0, len(lines)) if index is None else (headers[index], [*headers, len(lines)][index + 1])
    opening = re.compile(rf"""[\s\[]*["']?{re.escape(key)}["']?\s*(=(?!=)|\])""")
    found = next((at for at in range(start, end) if opening.match(lines[at])), None)
    if found is None:
        return str(path) if index is None else f"{path}, line {start + 1}"
    value_starts_below = bool(re.search(r"""=\s*(\"\"\"|''')$""", lines[found]))
    is_multiline = '"""' in lines[found] or "'''" in lines[found]
    return f"{path}, line {found + 1 + value_starts_below + (line_in_value - 1) * is_multiline}"
