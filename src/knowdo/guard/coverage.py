"""Whether a request was guarded, and if not, why. Each reason is out of a fixed set."""

from collections.abc import Sequence

from knowdo.guard.exchange import Refusal
from knowdo.remedies.base import AFTER_A_CALL, UNSHUFFLED

SET_ASIDE, NO_CHOICE = "set aside", "no choice was made"
OTHER_ROUTE = "the route is not one that the guard can read"
_IDLE = {
    SET_ASIDE: "a remedy failed",
    NO_CHOICE: "the reply made no choice",
    AFTER_A_CALL: "the turn follows a tool's result",
    UNSHUFFLED: "the options' names are in the conversation, or not in the system prompt",
}


class Unguardable(Exception):
    """What a remedy wants would break the client's request. The text says how."""


def unguarded(dids: Sequence[str], overridden: bool, failed: bool, skipped: str | None) -> str | None:
    """Why no remedy acted. None if one did."""
    if failed:
        return _IDLE[SET_ASIDE]
    if overridden or any(did not in _IDLE for did in dids):
        return None
    return skipped or (_IDLE[dids[0]] if dids else "no remedy ran on this kind of request")


def turned_away(why: str) -> Refusal:
    """Not a 503, since the same request would be refused again."""
    return Refusal(422, "unguardable", f"The guard fails closed, and cannot guard this request: {why}.")
