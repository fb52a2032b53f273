"""How a request and its reply are written in `run.db`.

These keys are the stored format. A request is recognised by a hash of its JSON, so their order counts too.
"""

import hashlib
import json

from knowdo.core.conversation import ToolCall
from knowdo.core.model import ModelOutput, Request, Usage


def encode_request(request: Request) -> tuple[str, str]:
    """The request's JSON and its digest. Unset fields are left out, so a new field changes neither."""
    config, answers = request.config, request.config.answers
    fields = {
        "messages": request.messages,
        "tools": request.tools,
        "max_tokens": config.max_tokens,
        "answers": answers
        and {"options": answers.options, "marker": answers.marker, "reason_first": answers.reason_first},
        "want_probabilities": config.want_probabilities,
        "seed": config.seed,
        "until": config.prefill.until,
        "lead": config.prefill.text,
        "must_call": config.must_call,
        "temperature": config.temperature,
        "unsaid": config.prefill.replaces,
    }
    text = json.dumps({name: value for name, value in fields.items() if value})
    return text, hashlib.sha256(text.encode()).hexdigest()[:32]


def encode_reply(reply: ModelOutput) -> str:
    """The reply's JSON."""
    usage = reply.usage
    fields = {
        "text": reply.text,
        "reasoning": reply.reasoning,
        "tool_calls": [{"id": c.id, "name": c.name, "arguments": c.arguments} for c in reply.tool_calls],
        "finish": reply.finish,
        "usage": usage
        and {
            "input": usage.input,
            "output": usage.output,
            "cached": usage.cached,
            "reasoning": usage.reasoning,
            "estimated": usage.estimated,
        },
        "probabilities": reply.probabilities,
        "scored": reply.scored,
        "detail": reply.detail,
        "notes": reply.notes,
        "sent": reply.sent,
        "raw": reply.raw,
        "turn": reply.turn,
    }
    return json.dumps(fields)


def decode_reply(text: str) -> ModelOutput:
    """The reply that `encode_reply` wrote."""
    fields = json.loads(text)
    usage = fields["usage"]
    return ModelOutput(
        text=fields["text"],
        reasoning=fields["reasoning"],
        tool_calls=tuple(ToolCall(c["id"], c["name"], c["arguments"]) for c in fields["tool_calls"]),
        finish=fields["finish"],
        usage=usage
        and Usage(usage["input"], usage["output"], usage["cached"], usage["reasoning"], usage["estimated"]),
        probabilities=fields["probabilities"],
        scored=fields["scored"],
        detail=fields["detail"],
        notes=tuple(fields["notes"]),
        sent=fields["sent"],
        raw=fields["raw"],
        turn=fields.get("turn"),
    )
