"""Rules in Pydantic AI, as a capability whose hooks check each reply and each call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ApprovalRequired, ToolFailed
from pydantic_ai.messages import TextPart

from knowdo.core.conversation import Message, ToolCall, assistant_message
from knowdo.frameworks.checker import Blocked, Checker, Outcome, final_text


@dataclass
class RulesCapability(AbstractCapability):  # type: ignore[misc]
    """Stops the calls that break a rule, or defers them for approval."""

    checker: Checker
    _outcomes: dict[ToolCall, Outcome] = field(default_factory=dict, init=False, repr=False)
    _settings: Any = field(default=None, init=False, repr=False)

    async def for_run(self, ctx: Any) -> "RulesCapability":
        """Each run keeps the outcomes of its own last reply."""
        return replace(self)

    async def after_model_request(self, ctx: Any, *, request_context: Any, response: Any) -> Any:
        """Check the reply. If all its calls are blocked, words take their place and end the run."""
        calls, parameters = [*map(_call, response.tool_calls)], request_context.model_request_parameters
        history = _messages([message for message in ctx.messages if message is not response])
        self._outcomes, self._settings = {}, request_context.model_settings
        outcomes = await self._review(ctx, history, response.text or "", calls)
        for call, outcome in zip(calls, outcomes, strict=True):
            is_output = any(tool.name == call.name for tool in parameters.output_tools)
            if is_output and outcome.action not in ("allow", "hold"):
                raise Blocked(outcome.text)  # an output function, which the hooks of tools do not see
            if outcome.action != "allow" or call not in self._outcomes:
                self._outcomes[call] = outcome
        if not (words := final_text(outcomes)):
            return response
        if not parameters.allow_text_output or parameters.output_object:
            raise Blocked(words)
        return replace(response, parts=[TextPart(words)], finish_reason="stop", provider_response_id=None)

    async def after_tool_validate(self, ctx: Any, *, call: Any, tool_def: Any, args: Any) -> Any:
        """Carry out the outcome. Every call passes here, even one that the application will run itself."""
        outcome = self._outcomes.get(own := _call(call)) or await self._review_again(ctx, own)
        if outcome.result:
            raise ToolFailed(outcome.result)
        if outcome.action == "confirm" and not ctx.tool_call_approved:
            raise ApprovalRequired({"rules": outcome.text})
        return args

    async def _review_again(self, ctx: Any, call: ToolCall) -> Outcome:
        """For a call of a resumed run, one that has been edited, or one that another tool makes."""
        at = max((at for at, one in enumerate(ctx.messages) if one.kind == "response"), default=0)
        reply = ctx.messages[at] if ctx.messages and ctx.messages[at].kind == "response" else None
        made = [*map(_call, reply.tool_calls)] if reply else []
        if all(one.id != call.id for one in made):
            return (await self._review(ctx, _messages(ctx.messages), "", [call]))[0]
        calls = [call if one.id == call.id else one for one in made]
        text = (reply and reply.text) or ""
        outcomes = await self._review(ctx, _messages(ctx.messages[:at]), text, calls)
        return outcomes[calls.index(call)]

    async def _review(
        self, ctx: Any, history: list[Message], text: str, calls: list[ToolCall]
    ) -> list[Outcome]:
        """The history is partial if the provider holds its start, or a summary has taken its place."""
        settings = {**(ctx.model.settings or {}), **(self._settings or ctx.model_settings or {})}
        is_stored = any(
            name.endswith(("_previous_response_id", "_conversation_id")) and value not in (None, "auto")
            for name, value in settings.items()
        )
        is_summary = any(part.part_kind == "compaction" for one in ctx.messages for part in one.parts)
        return await self.checker.areview(history, text, calls, ctx.deps, is_stored or is_summary)


def _call(part: Any) -> ToolCall:
    return ToolCall(part.tool_call_id, part.tool_name, part.args_as_json_str())


def _messages(history: Sequence[Any]) -> list[Message]:
    requests = [message for message in history if message.kind == "request"]
    system = next((one.instructions for one in reversed(requests) if one.instructions), None)
    opening = [Message(role="system", content=system)] if system else []
    return [*opening, *(message for one in history for message in _converted(one))]


def _converted(message: Any) -> Iterator[Message]:
    if message.kind == "response":
        yield assistant_message(message.text or "", [*map(_call, message.tool_calls)])
        return
    for part in message.parts:
        if part.part_kind in ("system-prompt", "user-prompt"):
            pieces = [part.content] if isinstance(part.content, str) else part.content
            texts = (piece if isinstance(piece, str) else getattr(piece, "content", "") for piece in pieces)
            content = "\n".join(text for text in texts if text and isinstance(text, str))
            yield Message(role=part.part_kind.removesuffix("-prompt"), content=content)
        elif hasattr(part, "outcome"):
            text, failed = part.model_response_str(wrap_if_error=False), part.outcome != "success"
            yield Message(role="tool", tool_call_id=part.tool_call_id, content=text, is_error=failed)
        elif part.part_kind == "retry-prompt" and part.tool_name:
            text = part.model_response()
            yield Message(role="tool", tool_call_id=part.tool_call_id, content=text, is_error=True)
