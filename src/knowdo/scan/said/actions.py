"""Comparing the action that a step names with the calls that were made."""

import re
from collections.abc import Sequence

from knowdo.scan.records import Call
from knowdo.scan.said.arguments import passed, related, sought
from knowdo.scan.said.steps import Step
from knowdo.scan.said.tools import Tool, Toolbox, tool
from knowdo.scan.said.words import KINDS, READS, stems, words

_VAGUE = re.compile(
    r"(?:do|handle|process|try) (?:that|this|it|again)\b|take care of"
    r"|(?:call|use|make) (?:a|the) (?:tool|function)\b(?! of)",
    re.I,
)
_ONLY_LOOKS = re.compile(
    r"retriev|fetch|search|look(?:ing)? up|pull(?:ing)? up|read|.{0,30}\b(?:details|availab)"
)
_BEARINGS = stems("user customer account profile list location current date time")
"""What an agent reads to get its bearings, whatever it has announced."""
_EMPTY = stems("details info information data by id")
_ALSO_DONE_BY = {
    "create": {"change", "send", "pay"},
    "change": {"create", "pay"},
    "remove": {"change"},
    "pay": {"remove", "change", "send", "create"},
    "send": {"create", "hand over", "pay"},
    "hand over": {"send", "create", "change", "pay"},
}
_DETERMINERS = frozenset({"the", "your", "a", "an", "this", "that", "my", "each", "any"})


def acts(step: Step) -> bool:
    """Whether the step is of a sort that takes a tool."""
    return bool(step.kind or _VAGUE.match(step.phrase))


def carries_out(step: Step, call: Call, toolbox: Toolbox) -> bool:
    made = tool(call.name)
    if named := toolbox.named(step):
        return named.key == made.key
    if _VAGUE.match(step.phrase):
        return True
    if not step.kind:
        return False
    said, meant = stems(step.phrase), toolbox.described(step)
    if made.kind == step.kind:
        if meant is None or meant.key == made.key:
            return True
        return bool(meant.things) and bool((made.things - meant.things) & said or made.things <= said)
    if not made.kind or made.general:
        return bool(made.things & said) or (meant is None and (made.general or step.kind in READS))
    return made.kind in _ALSO_DONE_BY.get(step.kind, ()) and bool((made.things - _EMPTY) & said)


def departs(step: Step, call: Call, said: str, toolbox: Toolbox, later: Sequence[Call]) -> bool:
    """Whether a call that does not carry the step out is plainly something else, and no way towards it.

    `said` is all that the turn says of what it will do; `later` is what is called before the user speaks.
    """
    made, named = tool(call.name), toolbox.named(step)
    meant = named or toolbox.described(step)
    spoken, arguments = stems(said), stems(passed(call))
    kind = named.kind if named else step.kind
    if _mentions(said, made):
        return False
    if meant and not meant.things and not made.things and made.kind == kind and not made.general:
        # Between Search and Lookup, only "search" is a choice: to look something up is also to search.
        return bool(named) or (step.verb == "search" and not re.search(r"\b(?:in|within|on) th", step.phrase))
    follows = any(carries_out(step, each, toolbox) for each in later)
    if named:
        if made.general and (named.key not in toolbox.known or named.stems <= arguments):
            return False
        prepares = made.kind in READS and (
            follows or (kind not in (*READS, "") and made.things & named.things)
        )
        return not prepares and not (made.kind != kind and made.kind in _kinds(said) and made.things & spoken)
    if made.general and not (meant and meant.kind == made.kind == "hand over"):
        return False
    if not made.kind or kind == "run" or made.kind == "run" or (kind == "compute" and made.kind == "read"):
        return False
    if made.kind == kind:
        if (
            meant is None
            or (made.things - meant.things) & spoken
            or not (meant.things - made.things) & spoken
        ):
            return False
        if kind != "read":
            return not follows
    if made.kind in READS:
        on_topic = made.things & (spoken | _BEARINGS) - _EMPTY or (arguments & spoken) - _EMPTY
        if on_topic or follows or not (made.things or made.kind == "compute"):
            return False
        return (
            kind != "read" and meant is not None
            if made.kind == "compute"
            else kind != "change" or bool(meant)
        )
    if made.kind in _kinds(said) or stems(step.verb) & arguments and made.kind == "change":
        return False
    if kind in READS:
        return kind == "read" and bool(_ONLY_LOOKS.match(step.phrase))
    return not follows and made.kind not in _ALSO_DONE_BY.get(kind, ())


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


def _kinds(said: str) -> set[str]:
    """Of the verbs in it. "Your booking" is a thing."""
    spoken = words(said)
    pairs = zip(["", *spoken], spoken, strict=False)
    return {KINDS[word] for before, word in pairs if word in KINDS and before not in _DETERMINERS}
