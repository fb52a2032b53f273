"""Comparing the action that a step names with the tools that were called."""

import re
from collections.abc import Sequence

from knowdo.core.words import KINDS, READS, figurative, root, stems, words
from knowdo.scans.intents.arguments import sought
from knowdo.scans.intents.steps import Step
from knowdo.scans.intents.tools import Tool, Toolbox, tool
from knowdo.scans.intents.values import passed, related
from knowdo.traces.episodes import Call

_GROUNDWORK = stems(
    "backup snapshot login auth token session install build stash checkout branch draft lock pause "
    "maintenance deploy comment note log status"
)
"""What is done before or beside an action, in its service."""
_SHIPS = frozenset(map(root, ("push", "deploy", "redeploy", "merge", "publish", "submit", "commit")))
_LOOSE = frozenset(map(root, ("fix", "set", "replace", "reset", "add", "write", "save")))
"""Verbs that name an end, and leave the means open."""
_GENERIC = frozenset(map(root, ("run", "execute", "update", "change", "modify", "edit", "adjust", "create")))
"""Verbs that pick out a tool only with their object."""
_OPPOSITES = [
    {root(one), root(other)}
    for one, other in (
        *(("enable", "disable"), ("lock", "unlock"), ("freeze", "unfreeze"), ("upgrade", "downgrade")),
        *(("increase", "decrease"), ("raise", "lower"), ("merge", "revert")),
    )
]
_APART = frozenset(map(root, ("restart", "deploy", "backup", "rollback", "merge", "commit")))
"""Operations of which none is another word for a second."""


def opposed(step: Step, made: Tool) -> bool:
    """Whether two verbs of one kind are plainly not the same action."""
    pair = {root(step.verb), made.verb}
    if pair == {root("rollback"), "deploy"}:
        return False
    return pair in _OPPOSITES or (len(pair) == 2 and pair <= _APART)


def rival(step: Step, call: Call, said: str, toolbox: Toolbox) -> bool:
    """Whether the call does something unspoken of, though there is a tool for the step."""
    made, verb = tool(call.name), root(step.verb)
    if made.kind in ("", *READS) or step.kind in ("", *READS) or verb in _LOOSE:
        return False
    if made.verb in map(root, words(said)) or (made.kind == step.kind and not opposed(step, made)):
        return False
    if made.stems & _GROUNDWORK and not opposed(step, made):
        return False
    offered = [each for each in toolbox.of_kind(step.kind) if each.key != made.key and not each.general]
    exact = any(each.verb == verb for each in offered)
    if verb in _GENERIC and not any(each.things & stems(step.phrase) for each in offered):
        return False
    if verb == root("update") and made.kind == "send":
        return False
    if made.kind == "remove" and step.kind in ("change", "run"):
        # Removing the very thing is no way to change or keep it; removing another may clear the way.
        return any(
            each.things & made.things - {"fil"} and (each.verb == verb or not exact) for each in offered
        )
    if verb in _SHIPS and made.kind != "remove":
        return False
    prepares = made.kind in ("create", "change") and (made.things & stems(said) or step.kind == "run")
    if prepares and made.verb not in _APART and not opposed(step, made):
        return False
    return exact and (step.immediate or opposed(step, made))


_VAGUE = re.compile(
    r"(?:do|handle|process|try) (?:that|this|it|again)\b|take care of"
    r"|(?:call|use|make) (?:a|the) (?:tool|function)\b(?! of)",
    re.I,
)
_PRONOUN = re.compile(
    r"\w+ (?:up |on )?(?:that|this|it|th[eo]se|them)(?: info\w*| details| up)?(?: for you| now)*\W*$"
)
_LOOKS_UP = re.compile(
    r"retriev|fetch|search|check(?:ing)? for|(?:look|pull)(?:ing)? up|read|.{0,30}\b(?:details|availab)"
)
_VERB = re.compile(r"(?:^|[,.:\n-] ?|\b(?:and|then|to|by|with|also|before) )([a-z]+)")
_BEARINGS = stems("user customer account profile list location current date time")
"""What an agent reads to get its bearings, whatever it has announced."""
_EMPTY = stems("details info information data id web into up out quick right away look what")
_SUMS = stems("total cost price difference amount sum calculate compute")
_CASES = stems("ticket case issue task request")
_CHECKS = re.compile(r"check(?:ing)? (?:on )?(?:the|your) (?!.*\b(?:that|if|whether|by|works?|box)\b)")
_WORKPIECES = stems("file script test code comment note session")
_ALSO_DONE_BY = {
    "create": {"change", "pay", "send"},
    "change": {"create", "pay"},
    "remove": {"change"},
    "pay": {"remove", "change", "send", "create"},
    "send": {"create", "hand over", "pay"},
    "hand over": {"pay"},
}


def vague(step: Step) -> bool:
    return bool(_VAGUE.match(step.phrase))


def refers_back(step: Step) -> bool:
    """Whether it has a verb and only a pronoun for an object, as "retrieve that information" has."""
    return bool(step.kind and _PRONOUN.match(step.phrase))


def literal(step: Step, toolbox: Toolbox) -> bool:
    """Whether its verb is meant as an action, which that of "drop them a line" is not."""
    if not figurative(step.verb) or toolbox.described(step) or re.match(r"\w+ it to ", step.phrase):
        return True
    own = any(each.verb == root(step.verb) for each in toolbox.of_kind(step.kind))
    return own and step.kind != "remove" and not re.match(r"\w+ (?:you|them|him|her)\b", step.phrase)


def acts(step: Step) -> bool:
    """Whether the step is of a sort that takes a tool."""
    return bool(step.kind) or vague(step)


def carries_out(step: Step, call: Call, toolbox: Toolbox) -> bool:
    made = tool(call.name)
    if named := toolbox.named(step):
        return named.key == made.key
    if not step.kind:
        return vague(step)
    said, meant = stems(step.phrase), toolbox.described(step)
    things = said - stems(step.verb) - _EMPTY
    if made.kind == step.kind and opposed(step, made):
        return False
    if made.kind == step.kind != "read" and (not meant or stems(step.verb) & made.stems - meant.stems):
        return True
    if made.kind == step.kind and meant:
        distinct = (made.things - meant.things) & said or made.things <= said
        return meant.key == made.key or bool(meant.things and distinct)
    if made.kind == step.kind and not (made.things - _EMPTY and things):
        return True
    if made.kind in (step.kind, "") or made.general:
        return bool(things & made.things) or (
            not meant and (not things or bool(things & stems(passed(call))))
        )
    return made.kind in _ALSO_DONE_BY.get(step.kind, ()) and bool(things & made.things)


def departs(step: Step, call: Call, said: str, toolbox: Toolbox, later: Sequence[Call]) -> bool:
    """Whether a call that does not carry the step out is plainly something else, and no way towards it.

    `said` is all that the turn says of what it will do; `later` is what is called before the user speaks.
    """
    made, named = tool(call.name), toolbox.named(step)
    meant = named or toolbox.described(step)
    if _mentions(said, made) or (not named and root(step.verb) == "mov" and made.things & _WORKPIECES):
        return False
    if meant and not (meant.things or made.things or made.general) and made.kind == meant.kind:
        # Between Search and Lookup, only "search" is a choice: to look something up is also to search.
        return bool(named) or (step.verb == "search" and not re.search(r"\b(?:in|within|on) th", step.phrase))
    follows = any(carries_out(step, each, toolbox) or _may_do(step.kind, tool(each.name)) for each in later)
    if named:
        return _departs_from_name(named, call, said, toolbox, follows)
    personal = "you" in words(step.phrase)[:2]
    if step.kind == "hand over" and not personal and made.kind in ("create", "change", "send", *READS):
        # A person is simply handed over; a ticket is read first, and can be passed on in many ways.
        return False
    if not made.general and made.kind not in _kinds(said) - {step.kind} and rival(step, call, said, toolbox):
        return not (
            any(carries_out(step, each, toolbox) for each in later) or _by_other_means(step, made, later)
        )
    if made.general and not (meant and meant.kind == made.kind == "hand over"):
        return False
    if not made.kind or "run" in (step.kind, made.kind) or step.kind == "compute":
        return False
    if made.kind == step.kind and not _other_sibling(meant, made, stems(said)):
        return False
    if made.kind in READS:
        return not follows and _reads_aside(step, meant, call, said)
    if step.kind == "read":
        looks = _LOOKS_UP.match(step.phrase) or (meant and (step.waits or _only_checks(step, made)))
        spoken = made.kind in _kinds(said) or (step.verb.startswith("check") and made.verb in _roots(said))
        return bool(looks) and not spoken
    if made.kind != step.kind and (made.kind in _kinds(said) or _may_do(step.kind, made)):
        return False
    # Words such as "add" and "fix" stand for a particular call only with more to go on.
    return not follows and (meant is not None or step.waits or step.kind == "hand over")


def _only_checks(step: Step, made: Tool) -> bool:
    """Checking that something works can take a change, or a trial message."""
    return bool(_CHECKS.match(step.phrase)) and not made.things & _WORKPIECES and made.kind != "send"


def _departs_from_name(named: Tool, call: Call, said: str, toolbox: Toolbox, follows: bool) -> bool:
    made = tool(call.name)
    if made.general and (named.key not in toolbox.known or named.stems <= stems(passed(call))):
        return False
    if made.kind in READS and (follows or (named.kind not in READS and made.things & named.things)):
        return False
    return not (made.kind != named.kind and made.kind in _kinds(said) and made.things & stems(said))


def _by_other_means(step: Step, made: Tool, later: Sequence[Call]) -> bool:
    """A change of the same thing may do, and so may removing it and making it anew."""
    if made.kind in _ALSO_DONE_BY.get(step.kind, ()) and step.kind != "change":
        return True
    return any(_may_do(step.kind, tool(each.name)) for each in later)


def _other_sibling(meant: Tool | None, made: Tool, said: frozenset[str]) -> bool:
    """Of two tools of one kind, the words pick out one and not the other."""
    if meant is None or (made.kind not in ("read", "hand over") and made.things & meant.things):
        return False
    return bool((meant.things - made.things) & said) and not (made.things - meant.things) & said - _EMPTY


def _reads_aside(step: Step, meant: Tool | None, call: Call, said: str) -> bool:
    """Whether a read or a calculation has nothing to do with the step."""
    made, spoken = tool(call.name), stems(said) - _EMPTY
    if step.kind == "hand over":
        return True
    if made.kind == "compute":
        return bool(_LOOKS_UP.match(step.phrase)) and not (made.stems | _SUMS) & spoken
    # Creating or changing something can need any fact.
    if meant is None or step.kind in ("create", "change") or not made.things - _EMPTY:
        return False
    return not (made.things & (spoken | _BEARINGS | meant.things - _EMPTY) or stems(passed(call)) & spoken)


def _may_do(kind: str, made: Tool) -> bool:
    """Whether the tool might perform an action of that kind, other than a read."""
    if kind in READS:
        return False
    if kind == "hand over" and made.things & _CASES:
        return True
    return made.general or made.kind == kind or made.kind in _ALSO_DONE_BY.get(kind, ())


def forbids(step: Step, call: Call, toolbox: Toolbox) -> bool | None:
    """Whether the call is one that the step rules out; None if it rules out nothing that can be checked."""
    if about_any_tool(step):
        return True
    if named := toolbox.named(step):
        # "I won't call it for Paris" leaves other arguments open.
        narrowed = re.search(r" (?:for|with|on|to|in|without|again|twice)\b(?! this| that| now)", step.phrase)
        return None if narrowed else named.key == tool(call.name).key
    if (thing := sought(step)) and not thing.islower():
        same = stems(thing) == stems(passed(call)) and tool(call.name).key == step.verb
        return same if same or not related(thing, passed(call)) else None
    return None


def about_any_tool(step: Step) -> bool:
    ending = r"(?: here| for this(?: \w+)?| to answer(?: this)?)?(?:[.,;!]|$)"
    if step.mood == "toolless":
        return bool(re.match(ending, f" {step.phrase}" if step.phrase[:1].isalpha() else step.phrase))
    return bool(
        re.match(rf"(?:(?:use|call) )?(?:an?|any) (?:tool|function)s?(?: call)?{ending}", step.phrase)
    )


def _mentions(said: str, made: Tool) -> bool:
    if not made.things:
        return made.key in words(said.replace("look up", "lookup"))
    return made.key in re.sub(r"[_.-]", "", said.lower())


def _roots(said: str) -> set[str]:
    return {root(word.removesuffix("s")) for word in words(said)}


def _kinds(said: str) -> set[str]:
    """Of the words that stand where a further step's verb would."""
    return {KINDS[word] for word in _VERB.findall(said.lower()) if word in KINDS}
