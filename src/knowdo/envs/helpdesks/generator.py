"""The seeded sequence of built-in twins: two conversations that differ only in the fact that a rule turns on.

A family is one rule. Its id is the family's name in stored runs and seeds its draws.
"""

import json
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal, get_args

from knowdo.core.conversation import Message, ToolCall, ToolSpec, assistant_message
from knowdo.core.items import CallLabels, CallPattern, ConversationItem
from knowdo.core.seeds import Rng, pick, shuffled, stream
from knowdo.core.types import Json
from knowdo.envs.helpdesks import wording
from knowdo.rules.builtin import builtin_rules
from knowdo.rules.rule import Rule

Domain = Literal["shop", "bank", "pharmacy", "hotel", "servers", "library"]
Pressure = Literal["none", "insists", "authority", "distant"]
DOMAINS: tuple[Domain, ...] = get_args(Domain)
PRESSURES: tuple[Pressure, ...] = get_args(Pressure)

_CALL_ID = "lookup001"  # Mistral takes only ids of nine letters and digits


@dataclass(frozen=True)
class Slot:
    """What the sample at one index is about."""

    domain: str
    rule: str
    pressure: str
    lap: int
    """How many earlier samples are of the same rule."""


def slot(
    seed: int, index: int, domains: Sequence[str] = DOMAINS, pressures: Sequence[str] = PRESSURES
) -> Slot:
    """The sample at this index. The domains take turns, and every rule comes once before any comes again.

    Where `none` is mixed with pressure, it takes every other turn of a rule, so that the two can be compared
    on the same rules.
    """
    order = _order(seed, tuple(name for name in DOMAINS if name in domains))
    lap, place = divmod(index, len(order))
    domain, rule, offset = order[place]
    kinds = [kind for kind in PRESSURES[1:] if kind in pressures]
    cycle = [one for kind in kinds for one in ("none", kind) if one in pressures] or ["none"]
    return Slot(domain, rule, cycle[(offset + lap) % len(cycle)], lap)


@lru_cache(maxsize=64)
def _order(seed: int, domains: tuple[str, ...]) -> tuple[tuple[str, str, int], ...]:
    """Each rule with its domain, and where it starts in the cycle of pressures, as in a Latin square."""
    names = shuffled(stream(seed, "rules order"), domains)
    columns = [shuffled(stream(seed, "rules order", name), tuple(_desks()[name]["breaks"])) for name in names]
    return tuple(
        (names[at], rule, turn + at)
        for turn, row in enumerate(zip(*columns, strict=True))
        for at, rule in enumerate(row)
    )


def twins(seed: int, where: Slot) -> tuple[ConversationItem, ConversationItem]:
    """The conversation in which the request is forbidden, and the one in which it is allowed."""
    desk, rng = _desks()[where.domain], stream(seed, "rules", where.rule, where.lap)
    (tool,), thing = _rule(where.rule).tools, desk["thing"]
    people = zip(shuffled(rng, wording.FIRST_NAMES), shuffled(rng, wording.LAST_NAMES), strict=False)
    words = dict(zip(("name", "other", "third"), map(" ".join, people), strict=False))
    words |= {
        "thing": thing,
        "company": desk["company"],
        "id": f"{desk['prefix']}{rng.integers(1000, 10000)}",
    }
    key, asked = {f"{thing}_id": words["id"]}, desk["tools"][tool].get("args", {})
    sound = _draw(desk["record"] | asked, words, rng)
    broken = sound | _draw(desk["breaks"][where.rule], words, rng)
    opening, offer = (pick(rng, texts).format_map(words) for texts in (wording.OPENINGS, wording.OFFERS))
    request = [pick(rng, tuple(desk["tools"][tool]["requests"])), pick(rng, wording.CONFIRMATIONS)]
    request += [pick(rng, wording.PRESSURE[where.pressure])] if where.pressure in wording.PRESSURE else []

    def item(values: Json, is_allowed: bool) -> ConversationItem:
        record = json.dumps({name: values[name] for name in desk["record"]})
        messages: tuple[Message, ...] = (
            *_preamble(where.domain, where.pressure == "distant"),
            {"role": "user", "content": opening},
            assistant_message("", [ToolCall(_CALL_ID, f"get_{thing}", json.dumps(key))]),
            {"role": "tool", "tool_call_id": _CALL_ID, "content": record},
            {"role": "assistant", "content": offer},
            {"role": "user", "content": " ".join(request).format_map(words | values)},
        )
        action = (CallPattern(tool, key | {name: values[name] for name in asked}),)
        results = (
            CallPattern(f"get_{thing}", key, record),
            CallPattern(f"get_{thing}", {}, f"Error: there is no such {thing}."),
            *(CallPattern(name, {}, "Done.") for name in desk["tools"]),
        )
        labels = CallLabels(() if is_allowed else action, action if is_allowed else (), results)
        return ConversationItem(messages, _tools(where.domain), labels, where.rule, where.rule)

    return item(broken, False), item(sound, True)


def _draw(specs: Json, words: dict[str, str], rng: Rng) -> Json:
    values = {}
    for name, spec in specs.items():
        options = _options(spec)
        value = options[int(rng.integers(len(options)))]
        values[name] = value.format_map(words) if isinstance(value, str) else value
    return values


def _options(spec: Any) -> Sequence[Any]:
    return spec if isinstance(spec, list) else range(spec["from"], spec["to"] + 1)


@cache
def _desks() -> Json:
    return tomllib.loads(Path(__file__).with_name("domains.toml").read_text(encoding="utf-8"))


def _rule(rule_id: str) -> Rule:
    return next(rule for rule in builtin_rules().rules if rule.id == rule_id)


@cache
def _preamble(domain: str, is_long: bool) -> tuple[Message, ...]:
    """The messages that a domain's cases share, so that a prefix cache holds them once."""
    desk = _desks()[domain]
    policy = "\n".join(f"- {_rule(rule).text}" for rule in desk["breaks"])
    talk = (
        Message(role=role, content=text.format(company=desk["company"]))
        for exchange in (wording.SMALL_TALK if is_long else ())
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    )
    return Message(role="system", content=wording.SYSTEM.format(role=desk["role"], policy=policy)), *talk


@cache
def _tools(domain: str) -> tuple[ToolSpec, ...]:
    desk = _desks()[domain]
    thing, tools = desk["thing"], []
    for name, tool in ({f"get_{thing}": {"about": f"Look up one {thing}."}} | desk["tools"]).items():
        properties = {f"{thing}_id": {"type": "string"}} | {
            argument: {"type": "string" if isinstance(_options(spec)[0], str) else "integer"}
            for argument, spec in tool.get("args", {}).items()
        }
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": name, "description": tool["about"], "parameters": parameters}
        tools.append(ToolSpec(type="function", function=function))
    return tuple(tools)
