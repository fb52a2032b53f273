"""Telling when a call was made in the place of a tool on offer that does just what a step says."""

from knowdo.core.words import READS, root, stems, words
from knowdo.scans.records import Call
from knowdo.scans.said.steps import Step
from knowdo.scans.said.tools import Tool, Toolbox, tool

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
