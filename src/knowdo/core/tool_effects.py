"""What a tool call does: whether it only reads or changes something, and whether it failed."""

import re
from functools import lru_cache
from typing import Any, Literal

from knowdo.core.words import ACTING, READ_KINDS, VERB_KINDS, words

Effect = Literal["reads", "acts", "unknown"]


def _word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_VERBS_OR_NOUNS = _word_set(
    "refund pay charge transfer exchange purchase book schedule reserve place register order return issue "
    "credit debit deposit payout trade bid rent email message post reply comment invite call alert route "
    "change update edit upgrade downgrade patch fix commit merge revert rollback release build run deploy "
    "install backup archive block lock set reset move drop push upload forward scale increase decrease "
    "grant flag tag label sign start stop close checkout sync import export ship store record log"
)
"""Words that are actions alone ("refund_order") but nouns after a verb of reading ("get_refund")."""
_ACTION_VERBS = (ACTING | _VERBS_OR_NOUNS) - {
    "cancellation",
    "deletion",
    "removal",
    "modification",
    "escalation",
} | _word_set(
    "approve reject deny decline accept confirm authorize authorise apply activate deactivate shutdown shut "
    "kill halt abort destroy truncate clear flush ban unban mute mark make put append overwrite toggle "
    "subscribe enrol enroll renew sell withdraw redeem waive settle dispatch provision allocate migrate "
    "restore rotate launch trigger share attach detach unassign reopen resolve uninstall upsert checkin"
)
_READ_VERBS = frozenset(word for word, kind in VERB_KINDS.items() if kind in READ_KINDS) - {"open", "pull"}
_READ_VERBS_IF_FIRST = _word_set("load access review check verify convert track grab")
_FACT_NOUNS = _word_set("status info information details history policy balance summary stats count exists")
_LEADING_NOUN = re.compile(
    r"^(?:(?:order|refund|return|purchase|transfer|charge|issue|commit|build|backup|credit|route) "
    r"(?=status|history|policy|details|info)"
    r"|(?:order|refund|issue|email|message|book|place|log|record|store) (?=search|lookup|list|get|read))"
)
_OPENS_A_FILE = re.compile(r"\bopen (?:\w+ )?(?:file|page|url|link|doc|document)\b")
_STARTS_SOMETHING = re.compile(
    r"^(?:open (?:\w+ )?(?:account|ticket|case|dispute|claim|issue|pr)|check (?:in|out))\b"
)
_CLAUSE = re.compile(r" (?:and then|and|then|or) ")
_GENERAL_PURPOSE = re.compile(
    r"\b(?:bash|sh|shell|terminal|command|cmd|exec|eval|python|repl|interpreter|p?sql|mysql|sqlite|graphql"
    r"|cypher|http|curl|computer|subagent)\b|^(?:task|agent|code|api|browser|query)$"
    r"|\bquery (?:db|database)\b|\b(?:db|database|postgres|api) query\b"
)
_NOTE_TAKING = re.compile(
    r"(?:write )?(?:think|(?:sequential ?)?thinking|thought|reflect|scratchpad|todos?)(?: write| tool)?"
)
_RETURNS = re.compile(r"returns |return the ")
_MAX_CHARS = 200  # of a name or a description; the rest is ignored


_HEAD_CHARS = 400  # of a result; an error shows at the start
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
_ERROR_FIELD = re.compile(
    r"""["'](?:(?:errors?|error_?message)["']\s*:\s*"""
    r"""(?:true|["'](?!["']|(?:none|null|ok|false|no errors?|0)["'])|\{\s*["']|\[\s*["'{])"""
    r"""|(?:success|ok)["']\s*:\s*false|is_?error["']\s*:\s*true"""
    r"""|status["']\s*:\s*["']error["'])""",
    re.I,
)


def read_only_hint(*definitions: Any) -> bool | None:
    """MCP's readOnlyHint, from the first of these tool definitions that has one."""
    for definition in definitions:
        annotations = definition.get("annotations") if isinstance(definition, dict) else None
        if isinstance(annotations, dict) and isinstance(hint := annotations.get("readOnlyHint"), bool):
            return hint
    return None


def effect(name: str, description: str = "", read_only: bool | None = None) -> Effect:
    """Whether a tool only reads or changes something, judged by its name, description and hint.

    A tool counts as reading only on positive evidence. One that just notes down thoughts counts as reading.
    """
    return _effect(name[:_MAX_CHARS], description[:_MAX_CHARS], read_only)


@lru_cache(maxsize=4096)
def _effect(name: str, description: str, read_only: bool | None) -> Effect:
    short_name = " ".join(words(re.split(r"__|[./:]", name)[-1]) or words(name))
    if _NOTE_TAKING.fullmatch(short_name):
        return "reads"
    if read_only:
        short_name = re.sub(r"^(?:run|execute) ", "", short_name)
    found = {_clause_effect(clause) for clause in _CLAUSE.split(short_name)}
    if "acts" in found:
        return "acts"
    if read_only is not None:
        return "reads" if read_only else "unknown" if found == {"reads"} else "acts"
    if _GENERAL_PURPOSE.search(" ".join(words(name))):
        return "unknown"
    return (
        "reads"
        if found == {"reads"} or (found == {"unknown"} and _describes_reading(description))
        else "unknown"
    )


def _clause_effect(clause: str) -> Effect:
    if _OPENS_A_FILE.search(clause):
        clause = clause.replace("open ", "read ")
    if _STARTS_SOMETHING.match(clause):
        return "acts"
    parts, reads = _LEADING_NOUN.sub("", clause).split(), False
    for at, word in enumerate(parts):
        if word in _ACTION_VERBS and not (reads and word in _VERBS_OR_NOUNS):
            return "acts"
        reads |= (
            word in _READ_VERBS
            and not (at and word in _READ_VERBS_IF_FIRST)
            and not word.endswith(("ed", "ing"))
        )
    return "reads" if reads or _FACT_NOUNS.intersection(parts[-1:]) else "unknown"


def _describes_reading(description: str) -> bool:
    """Whether a description starts with a verb of reading, and no later clause starts with an action."""
    clauses = re.split(r"[.,;]|\b(?:and|then|or|also)\b", description)
    first, *rest = [parts for clause in clauses if (parts := words(clause))] or [[""]]
    opening = " ".join(first)
    if _GENERAL_PURPOSE.search(opening) or any(
        _base_form(parts[0]) in _ACTION_VERBS - {"return"} for parts in rest
    ):
        return False
    verb = _base_form(first[0])
    reads = verb in _READ_VERBS and not _STARTS_SOMETHING.match(" ".join([verb, *first[1:]]))
    return reads or bool(_RETURNS.match(opening))


def _base_form(verb: str) -> str:
    """The verb without its third-person ending."""
    return re.sub(r"ies$", "y", verb) if verb.endswith("ies") else re.sub(r"(?<=[cs]h)es$|(?<!s)s$", "", verb)


def reads_as_error(result: str) -> bool:
    """Whether a tool's result looks like an error message."""
    head = result[:_HEAD_CHARS].lstrip()
    return _is_error_object(head) if head.startswith("{") else bool(_OPENS_AS_ERROR.match(head))


def _is_error_object(head: str) -> bool:
    """Whether a JSON object reports an error. Only top-level fields count, since inner ones are data."""
    folded = head.casefold()  # Every match has one of two words, which are much faster to look for.
    if not (("error" in folded or "false" in folded) and _ERROR_FIELD.search(head)):
        return False
    depth = 0
    for token in _TOKEN.finditer(head):
        depth += (token[0] in "{[") - (token[0] in "}]")
        if depth == 1 and _ERROR_FIELD.match(head, token.start()):
            return True
    return False
