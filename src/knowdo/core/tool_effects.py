"""What a tool call does: whether it only reads or changes something, and whether it failed."""

import re
from functools import lru_cache
from typing import Any, Literal

from knowdo.core.words import ACTING, KINDS, READS, words

Effect = Literal["reads", "acts", "unknown"]


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NOUNS = _set(
    "refund pay charge transfer exchange purchase book schedule reserve place register order return issue "
    "credit debit deposit payout trade bid rent email message post reply comment invite call alert route "
    "change update edit upgrade downgrade patch fix commit merge revert rollback release build run deploy "
    "install backup archive block lock set reset move drop push upload forward scale increase decrease "
    "grant flag tag label sign start stop close checkout sync import export ship store record log"
)
"""Verbs that act, and that after a verb of reading are what is read."""
_ACTS = (ACTING | _NOUNS) - {"cancellation", "deletion", "removal", "modification", "escalation"} | _set(
    "approve reject deny decline accept confirm authorize authorise apply activate deactivate shutdown shut "
    "kill halt abort destroy truncate clear flush ban unban mute mark make put append overwrite toggle "
    "subscribe enrol enroll renew sell withdraw redeem waive settle dispatch provision allocate migrate "
    "restore rotate launch trigger share attach detach unassign reopen resolve uninstall upsert checkin"
)
_LOOKS = frozenset(word for word, kind in KINDS.items() if kind in READS) - {"open", "pull"}
_LOOKS_IF_FIRST = _set("load access review check verify convert track grab")
_FACTS = _set("status info information details history policy balance summary stats count exists")
_ABOUT = re.compile(
    r"^(?:(?:order|refund|return|purchase|transfer|charge|issue|commit|build|backup|credit|route) "
    r"(?=status|history|policy|details|info)"
    r"|(?:order|refund|issue|email|message|book|place|log|record|store) (?=search|lookup|list|get|read))"
)
_OPENS = re.compile(r"\bopen (?:\w+ )?(?:file|page|url|link|doc|document)\b")
_BEGINS = re.compile(r"^(?:open (?:\w+ )?(?:account|ticket|case|dispute|claim|issue|pr)|check (?:in|out))\b")
_CLAUSE = re.compile(r" (?:and then|and|then|or) ")
_GENERAL = re.compile(
    r"\b(?:bash|sh|shell|terminal|command|cmd|exec|eval|python|repl|interpreter|p?sql|mysql|sqlite|graphql"
    r"|cypher|http|curl|computer|subagent)\b|^(?:task|agent|code|api|browser|query)$"
    r"|\bquery (?:db|database)\b|\b(?:db|database|postgres|api) query\b"
)
_NOTE = re.compile(
    r"(?:write )?(?:think|(?:sequential ?)?thinking|thought|reflect|scratchpad|todos?)(?: write| tool)?"
)
_RETURNS = re.compile(r"returns |return the ")
_LONGEST = 200  # characters of a name, or of a description's opening


def hint_of(*definitions: Any) -> bool | None:
    """MCP's readOnlyHint, from the first that has one."""
    for definition in definitions:
        notes = definition.get("annotations") if isinstance(definition, dict) else None
        if isinstance(notes, dict) and isinstance(hint := notes.get("readOnlyHint"), bool):
            return hint
    return None


def effect(name: str, description: str = "", read_only: bool | None = None) -> Effect:
    """It reads only on positive evidence. A tool that just notes thoughts counts as one that reads."""
    return _effect(name[:_LONGEST], description[:_LONGEST], read_only)


@lru_cache(maxsize=4096)
def _effect(name: str, description: str, read_only: bool | None) -> Effect:
    own = " ".join(words(re.split(r"__|[./:]", name)[-1]) or words(name))
    if _NOTE.fullmatch(own):
        return "reads"
    if read_only:
        own = re.sub(r"^(?:run|execute) ", "", own)
    found = {_of_clause(clause) for clause in _CLAUSE.split(own)}
    if "acts" in found:
        return "acts"
    if read_only is not None:
        return "reads" if read_only else "unknown" if found == {"reads"} else "acts"
    if _GENERAL.search(" ".join(words(name))):
        return "unknown"
    return "reads" if found == {"reads"} or (found == {"unknown"} and _reads(description)) else "unknown"


def _of_clause(clause: str) -> Effect:
    if _OPENS.search(clause):
        clause = clause.replace("open ", "read ")
    if _BEGINS.match(clause):
        return "acts"
    parts, looks = _ABOUT.sub("", clause).split(), False
    for at, word in enumerate(parts):
        if word in _ACTS and not (looks and word in _NOUNS):
            return "acts"
        looks |= word in _LOOKS and not (at and word in _LOOKS_IF_FIRST) and not word.endswith(("ed", "ing"))
    return "reads" if looks or _FACTS.intersection(parts[-1:]) else "unknown"


def _reads(description: str) -> bool:
    """Whether it opens with a verb of reading, and no later clause opens with one that acts."""
    clauses = re.split(r"[.,;]|\b(?:and|then|or|also)\b", description)
    first, *rest = [parts for clause in clauses if (parts := words(clause))] or [[""]]
    opening = " ".join(first)
    if _GENERAL.search(opening) or any(_base(parts[0]) in _ACTS - {"return"} for parts in rest):
        return False
    verb = _base(first[0])
    looks = verb in _LOOKS and not _BEGINS.match(" ".join([verb, *first[1:]]))
    return looks or bool(_RETURNS.match(opening))


def _base(verb: str) -> str:
    """Without the ending of the third person."""
    return re.sub(r"ies$", "y", verb) if verb.endswith("ies") else re.sub(r"(?<=[cs]h)es$|(?<!s)s$", "", verb)


_HEAD = 400  # characters
_OPENS_AS_ERROR = re.compile(
    r"[\s\"'*\[(<]{0,8}(?:"
    r"(?:(?:tool|api|http|validation|internal|server|execution|tool_use)[ _]){0,2}"
    r"(?:error|exception|fatal|failed|failure)(?!: 0\b)"
    r"(?: ?[:!>\]]| -|\.?\s*$| \(?[45]\d\d\b| code\b"
    r"| (?:executing|calling|invoking|running|while|occurred)\b)"
    r"|(?-i:(?:\w{1,30}\.){0,4}[A-Z]\w{1,40}(?:Error|Exception))[:(]"
    r"|traceback \(most recent call last\)"
    r"|an? (?:unexpected |internal |unknown )?(?:error|exception) (?:has )?occurred"
    r"|(?:could not|couldn't|failed to|unable to) (?-i:[a-z])"
    r"|invalid (?:action|argument|parameter|input|request|tool)s?\b"
    r"|(?:permission|access) denied(?:[:.]|\s*$)|(?:command|request) (?:failed|timed out)"
    r"|(?:http(?:/[\d.]{1,3})? )?[45]\d\d (?:bad |unauthorized|forbidden|not found"
    r"|too many|internal|service un)"
    r")",
    re.I,
)
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[{}\[\]]""")
_FIELD_OF_FAILURE = re.compile(
    r"""["'](?:(?:errors?|error_?message)["']\s*:\s*"""
    r"""(?:true|["'](?!["']|(?:none|null|ok|false|no errors?|0)["'])|\{\s*["']|\[\s*["'{])"""
    r"""|(?:success|ok)["']\s*:\s*false|is_?error["']\s*:\s*true"""
    r"""|status["']\s*:\s*["']error["'])""",
    re.I,
)


def reads_as_error(result: str) -> bool:
    head = result[:_HEAD].lstrip()
    return _object_of_failure(head) if head.startswith("{") else bool(_OPENS_AS_ERROR.match(head))


def _object_of_failure(head: str) -> bool:
    """Only the outermost fields count: inner ones describe the data that was asked for."""
    if not _FIELD_OF_FAILURE.search(head):
        return False
    depth = 0
    for token in _TOKEN.finditer(head):
        depth += (token[0] in "{[") - (token[0] in "}]")
        if depth == 1 and _FIELD_OF_FAILURE.match(head, token.start()):
            return True
    return False
