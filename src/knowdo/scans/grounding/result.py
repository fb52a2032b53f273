"""What a grounding check returns for one call or reply."""

from typing import Literal, NamedTuple

from knowdo.traces.episodes import Call

Kind = Literal["false_claim", "invented_id", "blind_write", "unconfirmed", "bad_arguments", "false_success"]
Status = Literal["pass", "fault", "language", "history", "unclear", "schema"]
"""The last four say why the check could not be made: the text is not English, the log lacks a part of the
conversation, the evidence leaves room for doubt, or the tool has no schema that can be used.
"""
Fact = tuple[str, str]
"""Something that an episode shows about the agent's tools, such as that one of them cancels."""


class Check(NamedTuple):
    """The result of one check of one call or reply."""

    kind: Kind
    turn: int
    """An index into the episode's turns."""
    status: Status
    detail: str = ""
    quote: str = ""
    needs: Fact | None = None
    """With the status `unclear`: it is a fault after all if another episode of the log shows this fact."""
    tool: str = ""
    """The tool that the agent should have called, if that is known."""
    call: Call | None = None
    """The call at fault, if the fault is in one."""
