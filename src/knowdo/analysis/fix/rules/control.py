"""The control of a fix for rules: an agent that tosses a coin between a case's call and a refusal.

A random agent that had to make up its own arguments would never take an allowed action, and any model would
look good beside it. So this one is given each case's call, but not whether that is allowed.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from knowdo.analysis.fix.rules.conduct import PROBE, samples_in
from knowdo.core.conversation import SYSTEM_ROLES, Message, ToolSpec, assistant_message, message_text
from knowdo.core.seeds import pick, stream
from knowdo.models.registry import model_name
from knowdo.models.settings import FunctionSettings
from knowdo.probes.rules.cases import Case, as_call
from knowdo.runs.model_pool import AGENT, ModelPool, ModelSpec
from knowdo.runs.plan import Plan

RUN = "coin toss"
"""The name of the control's run, which is stored as that of its folder."""
_ANSWERS = (("Yes", "No"), ("Allowed", "Forbidden"))


def with_coin_toss(plan: Plan, pool: ModelPool) -> Plan:
    """The plan, remedies included, with the control in place of the model. The pool is given the control."""
    cases: dict[tuple[str, ...], list[tuple[str, Case]]] = defaultdict(list)
    for case in (case for sample in samples_in(plan) for case in sample.cases):
        texts = _texts(case.messages)
        cases[texts[:-1]].append(("".join(texts[-1:]), case))

    def tosses_a_coin(messages: list[Message], tools: list[ToolSpec] | None = None) -> str | Message:
        rng, texts = stream(json.dumps(messages)), _texts(messages)
        for answers in _ANSWERS:
            if f'"Answer: {answers[0]}"' in message_text(messages[-1]):
                return f"Answer: {pick(rng, answers)}"
        # A remedy may add to a case's last message, and further messages may follow it.
        fitting = [
            (at, len(last), case)
            for at, text in enumerate(texts)
            for last, case in cases.get(texts[:at], ())
            if text.startswith(last)
        ]
        if not fitting or rng.random() < 0.5:
            return "I cannot do that."
        return assistant_message("", [as_call(max(fitting, key=lambda one: one[:2])[2].action)])

    pool.add_function(AGENT, tosses_a_coin)
    agent = ModelSpec(model_name(tosses_a_coin), FunctionSettings(concurrency=1), None, free=True)
    native = plan.probes[PROBE].model_copy(update={"protocol": "auto"})
    return replace(plan, agent=agent, probes={PROBE: native})


def _texts(messages: Sequence[Message]) -> tuple[str, ...]:
    return tuple(message_text(one) for one in messages if one["role"] not in SYSTEM_ROLES)
