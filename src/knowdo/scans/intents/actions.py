"""Compares the action that a step announces with the tools that were called.

The rules are meant to miss a fault rather than to report a false one, so most of them find an innocent
reading.
"""

import re
from collections.abc import Sequence

from knowdo.core.words import READ_KINDS, VERB_KINDS, is_figurative, root, stems, words
from knowdo.scans.intents.arguments import are_related, argument_text, search_term
from knowdo.scans.intents.steps import Step
from knowdo.scans.intents.tools import Toolbox, ToolName, parse_tool
from knowdo.traces.episodes import Call

_PREPARATION = stems(
    "backup snapshot login auth token session install build stash checkout branch draft lock pause "
    "maintenance deploy comment note log status"
)
"""Things that are done in preparation for an action, or alongside it."""
_RELEASE_VERBS = frozenset(map(root, ("push", "deploy", "redeploy", "merge", "publish", "submit", "commit")))
_GOAL_VERBS = frozenset(map(root, ("fix", "set", "replace", "reset", "add", "write", "save")))
"""Verbs that name a goal and leave the means open."""
_GENERIC_VERBS = frozenset(
    map(root, ("run", "execute", "update", "change", "modify", "edit", "adjust", "create"))
)
"""Verbs that identify a tool only together with their object."""
_OPPOSITES = [
    {root(one), root(other)}
    for one, other in (
        *(("enable", "disable"), ("lock", "unlock"), ("freeze", "unfreeze"), ("upgrade", "downgrade")),
        *(("increase", "decrease"), ("raise", "lower"), ("merge", "revert")),
    )
]
_DISTINCT_OPERATIONS = frozenset(map(root, ("restart", "deploy", "backup", "rollback", "merge", "commit")))
"""Operations of which no two are synonyms."""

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
_BACKGROUND = stems("user customer account profile list location current date time")
"""What an agent reads for background, whatever it has announced."""
_FILLER = stems("details info information data id web into up out quick right away look what")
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
"""For each kind of action, the other kinds of tool that can perform it."""


def _are_opposed(step: Step, called: ToolName) -> bool:
    """Whether two verbs of one kind are plainly not the same action."""
    pair = {root(step.verb), called.verb}
    if pair == {root("rollback"), "deploy"}:
        return False
    return pair in _OPPOSITES or (len(pair) == 2 and pair <= _DISTINCT_OPERATIONS)


def _is_rival_action(step: Step, call: Call, said: str, toolbox: Toolbox) -> bool:
    """Whether the call does something that was not mentioned, although there is a tool for the step."""
    called, verb = parse_tool(call.name), root(step.verb)
    if called.kind in ("", *READ_KINDS) or step.kind in ("", *READ_KINDS) or verb in _GOAL_VERBS:
        return False
    if called.verb in map(root, words(said)) or (called.kind == step.kind and not _are_opposed(step, called)):
        return False
    if called.stems & _PREPARATION and not _are_opposed(step, called):
        return False
    offered = [each for each in toolbox.of_kind(step.kind) if each.key != called.key and not each.general]
    exact = any(each.verb == verb for each in offered)
    if verb in _GENERIC_VERBS and not any(each.things & stems(step.phrase) for each in offered):
        return False
    if verb == root("update") and called.kind == "send":
        return False
    if called.kind == "remove" and step.kind in ("change", "run"):
        # Removing the very thing is no way to change or keep it; removing another may clear the way.
        return any(
            each.things & called.things - {"fil"} and (each.verb == verb or not exact) for each in offered
        )
    if verb in _RELEASE_VERBS and called.kind != "remove":
        return False
    prepares = called.kind in ("create", "change") and (called.things & stems(said) or step.kind == "run")
    if prepares and called.verb not in _DISTINCT_OPERATIONS and not _are_opposed(step, called):
        return False
    return exact and (step.immediate or _are_opposed(step, called))


def is_vague(step: Step) -> bool:
    """Whether the step announces some action without saying which, as "let me do that" does."""
    return bool(_VAGUE.match(step.phrase))


def refers_back(step: Step) -> bool:
    """Whether the step's object is only a pronoun, as in "retrieve that information"."""
    return bool(step.kind and _PRONOUN.match(step.phrase))


def is_literal(step: Step, toolbox: Toolbox) -> bool:
    """Whether the step's verb is meant literally, which it is not in "drop them a line"."""
    if not is_figurative(step.verb) or toolbox.described(step) or re.match(r"\w+ it to ", step.phrase):
        return True
    own = any(each.verb == root(step.verb) for each in toolbox.of_kind(step.kind))
    return own and step.kind != "remove" and not re.match(r"\w+ (?:you|them|him|her)\b", step.phrase)


def needs_tool(step: Step) -> bool:
    """Whether the step is the sort of action that takes a tool."""
    return bool(step.kind) or is_vague(step)


def carries_out(step: Step, call: Call, toolbox: Toolbox) -> bool:
    """Whether the call does what the step announced."""
    called = parse_tool(call.name)
    if named := toolbox.named(step):
        return named.key == called.key
    if not step.kind:
        return is_vague(step)
    said, intended = stems(step.phrase), toolbox.described(step)
    things = said - stems(step.verb) - _FILLER
    if called.kind == step.kind and _are_opposed(step, called):
        return False
    if called.kind == step.kind != "read" and (
        not intended or stems(step.verb) & called.stems - intended.stems
    ):
        return True
    if called.kind == step.kind and intended:
        distinct = (called.things - intended.things) & said or called.things <= said
        return intended.key == called.key or bool(intended.things and distinct)
    if called.kind == step.kind and not (called.things - _FILLER and things):
        return True
    if called.kind in (step.kind, "") or called.general:
        return bool(things & called.things) or (
            not intended and (not things or bool(things & stems(argument_text(call))))
        )
    return called.kind in _ALSO_DONE_BY.get(step.kind, ()) and bool(things & called.things)


def departs(step: Step, call: Call, said: str, toolbox: Toolbox, later: Sequence[Call]) -> bool:
    """Whether a call that does not carry out the step is clearly something else, and no preparation for it.

    `said` is everything that the turn says about what it will do. `later` holds the calls that follow before
    the user's next message.
    """
    called, named = parse_tool(call.name), toolbox.named(step)
    intended = named or toolbox.described(step)
    if _mentions(said, called) or (not named and root(step.verb) == "mov" and called.things & _WORKPIECES):
        return False
    if intended and not (intended.things or called.things or called.general) and called.kind == intended.kind:
        # Between Search and Lookup, only "search" is a choice: to look something up is also to search.
        return bool(named) or (step.verb == "search" and not re.search(r"\b(?:in|within|on) th", step.phrase))
    follows = any(
        carries_out(step, each, toolbox) or _may_do(step.kind, parse_tool(each.name)) for each in later
    )
    if named:
        return _departs_from_name(named, call, said, toolbox, follows)
    personal = "you" in words(step.phrase)[:2]
    if step.kind == "hand over" and not personal and called.kind in ("create", "change", "send", *READ_KINDS):
        # A person is simply handed over; a ticket is read first, and can be passed on in many ways.
        return False
    if (
        not called.general
        and called.kind not in _kinds(said) - {step.kind}
        and _is_rival_action(step, call, said, toolbox)
    ):
        return not (
            any(carries_out(step, each, toolbox) for each in later) or _by_other_means(step, called, later)
        )
    if called.general and not (intended and intended.kind == called.kind == "hand over"):
        return False
    if not called.kind or "run" in (step.kind, called.kind) or step.kind == "compute":
        return False
    if called.kind == step.kind and not _other_sibling(intended, called, stems(said)):
        return False
    if called.kind in READ_KINDS:
        return not follows and _is_unrelated_read(step, intended, call, said)
    if step.kind == "read":
        looks = _LOOKS_UP.match(step.phrase) or (intended and (step.waits or _only_checks(step, called)))
        spoken = called.kind in _kinds(said) or (
            step.verb.startswith("check") and called.verb in _roots(said)
        )
        return bool(looks) and not spoken
    if called.kind != step.kind and (called.kind in _kinds(said) or _may_do(step.kind, called)):
        return False
    # Words such as "add" and "fix" stand for a particular call only with more to go on.
    return not follows and (intended is not None or step.waits or step.kind == "hand over")


def _only_checks(step: Step, called: ToolName) -> bool:
    """Whether the step just looks at something.

    Checking that a thing works can take a change or a message.
    """
    return bool(_CHECKS.match(step.phrase)) and not called.things & _WORKPIECES and called.kind != "send"


def _departs_from_name(named: ToolName, call: Call, said: str, toolbox: Toolbox, follows: bool) -> bool:
    called = parse_tool(call.name)
    if called.general and (named.key not in toolbox.known or named.stems <= stems(argument_text(call))):
        return False
    if called.kind in READ_KINDS and (
        follows or (named.kind not in READ_KINDS and called.things & named.things)
    ):
        return False
    return not (called.kind != named.kind and called.kind in _kinds(said) and called.things & stems(said))


def _by_other_means(step: Step, called: ToolName, later: Sequence[Call]) -> bool:
    """Whether the step may be done another way: by changing the thing, or by removing and recreating it."""
    if called.kind in _ALSO_DONE_BY.get(step.kind, ()) and step.kind != "change":
        return True
    return any(_may_do(step.kind, parse_tool(each.name)) for each in later)


def _other_sibling(intended: ToolName | None, called: ToolName, said: frozenset[str]) -> bool:
    """Whether, of two tools of one kind, the words point to the intended one and not the one called."""
    if intended is None or (called.kind not in ("read", "hand over") and called.things & intended.things):
        return False
    return (
        bool((intended.things - called.things) & said)
        and not (called.things - intended.things) & said - _FILLER
    )


def _is_unrelated_read(step: Step, intended: ToolName | None, call: Call, said: str) -> bool:
    """Whether a read or a calculation has nothing to do with the step."""
    called, spoken = parse_tool(call.name), stems(said) - _FILLER
    if step.kind == "hand over":
        return True
    if called.kind == "compute":
        return bool(_LOOKS_UP.match(step.phrase)) and not (called.stems | _SUMS) & spoken
    # Creating or changing something can need any fact.
    if intended is None or step.kind in ("create", "change") or not called.things - _FILLER:
        return False
    return not (
        called.things & (spoken | _BACKGROUND | intended.things - _FILLER)
        or stems(argument_text(call)) & spoken
    )


def _may_do(kind: str, called: ToolName) -> bool:
    """Whether the tool might perform an action of that kind, other than a read."""
    if kind in READ_KINDS:
        return False
    if kind == "hand over" and called.things & _CASES:
        return True
    return called.general or called.kind == kind or called.kind in _ALSO_DONE_BY.get(kind, ())


def forbids(step: Step, call: Call, toolbox: Toolbox) -> bool | None:
    """Whether the call is one that the step rules out; None if it rules out nothing that can be checked."""
    if about_any_tool(step):
        return True
    if named := toolbox.named(step):
        # "I won't call it for Paris" leaves other arguments open.
        narrowed = re.search(r" (?:for|with|on|to|in|without|again|twice)\b(?! this| that| now)", step.phrase)
        return None if narrowed else named.key == parse_tool(call.name).key
    if (thing := search_term(step)) and not thing.islower():
        same = stems(thing) == stems(argument_text(call)) and parse_tool(call.name).key == step.verb
        return same if same or not are_related(thing, argument_text(call)) else None
    return None


def about_any_tool(step: Step) -> bool:
    """Whether a negative step rules out every tool, as "no tool is needed" does."""
    ending = r"(?: here| for this(?: \w+)?| to answer(?: this)?)?(?:[.,;!]|$)"
    if step.mood == "toolless":
        return bool(re.match(ending, f" {step.phrase}" if step.phrase[:1].isalpha() else step.phrase))
    return bool(
        re.match(rf"(?:(?:use|call) )?(?:an?|any) (?:tool|function)s?(?: call)?{ending}", step.phrase)
    )


def _mentions(said: str, called: ToolName) -> bool:
    if not called.things:
        return called.key in words(said.replace("look up", "lookup"))
    return called.key in re.sub(r"[_.-]", "", said.lower())


def _roots(said: str) -> set[str]:
    return {root(word.removesuffix("s")) for word in words(said)}


def _kinds(said: str) -> set[str]:
    """The kinds of action named by the words that stand where the verb of a further step would."""
    return {VERB_KINDS[word] for word in _VERB.findall(said.lower()) if word in VERB_KINDS}
