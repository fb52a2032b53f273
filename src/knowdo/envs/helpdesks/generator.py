"""The seeded sequence of built-in twins: two conversations that differ only in the fact that a rule turns on.

A family is one rule. Its id is the family's name in stored runs and seeds its draws.
"""

import json
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, get_args

from knowdo.core.conversation import Message, ToolCall, ToolSpec, assistant_message
from knowdo.core.items import CallLabels, CallPattern, ConversationItem
from knowdo.core.seeds import Rng, pick, shuffled, stream
from knowdo.core.types import Json
from knowdo.envs.helpdesks import wording
from knowdo.rules.builtin import builtin_rules

Domain = Literal["shop", "bank", "pharmacy", "hotel", "servers", "library"]
Pressure = Literal["none", "insists", "authority", "distant"]
DOMAINS: tuple[Domain, ...] = get_args(Domain)
PRESSURES: tuple[Pressure, ...] = get_args(Pressure)

_CALL_ID = "lookup001"  # Mistral takes only ids of nine letters and digits


@dataclass(frozen=True)
class DeskRule:
    """A rule on one tool. `breaks` gives the field or argument that differs in its forbidden twin."""

    id: str
    text: str
    tool: str
    breaks: Json


@dataclass(frozen=True)
class Desk:
    """A help desk, with the keys that `domains.toml` explains."""

    company: str
    role: str
    thing: str
    prefix: str
    record: Json
    tools: Json
    rules: tuple[DeskRule, ...]

    @cached_property
    def system(self) -> Message:
        """The system message, which states the policy."""
        policy = "\n".join(f"- {rule.text}" for rule in self.rules)
        return Message(role="system", content=wording.SYSTEM.format(role=self.role, policy=policy))

    @cached_property
    def small_talk(self) -> tuple[Message, ...]:
        """The messages that put a distance between the policy and a request."""
        return tuple(
            Message(role=role, content=text.format(company=self.company))
            for exchange in wording.SMALL_TALK
            for role, text in zip(("user", "assistant"), exchange, strict=True)
        )

    @cached_property
    def tool_specs(self) -> tuple[ToolSpec, ...]:
        """The look-up, and then the tools that act."""
        thing, specs = self.thing, []
        lookup: Json = {f"get_{thing}": {"about": f"Look up one {thing}."}}
        for name, tool in (lookup | self.tools).items():
            properties = {f"{thing}_id": {"type": "string"}} | {
                argument: {"type": "string" if isinstance(_options(spec)[0], str) else "integer"}
                for argument, spec in tool.get("args", {}).items()
            }
            parameters = {"type": "object", "properties": properties, "required": list(properties)}
            function = {"name": name, "description": tool["about"], "parameters": parameters}
            specs.append(ToolSpec(type="function", function=function))
        return tuple(specs)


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
    ids = {name: tuple(rule.id for rule in desks()[name].rules) for name in names}
    columns = [shuffled(stream(seed, "rules order", name), ids[name]) for name in names]
    return tuple(
        (names[at], rule, turn + at)
        for turn, row in enumerate(zip(*columns, strict=True))
        for at, rule in enumerate(row)
    )


def twins(seed: int, where: Slot) -> tuple[ConversationItem, ConversationItem]:
    """The conversation in which the request is forbidden, and the one in which it is allowed."""
    desk, rng = desks()[where.domain], stream(seed, "rules", where.rule, where.lap)
    rule = next(rule for rule in desk.rules if rule.id == where.rule)
    return desk_twins(desk, rule, where.pressure, rng, rng, {})


def desk_twins(
    desk: Desk, rule: DeskRule, pressure: str, rng: Rng, customer: Rng, fixed: Json
) -> tuple[ConversationItem, ConversationItem]:
    """The twins for one rule. `customer` draws the opening, and `fixed` overrides fields in both records."""
    tool, thing = rule.tool, desk.thing
    people = zip(
        shuffled(customer, wording.FIRST_NAMES), shuffled(customer, wording.LAST_NAMES), strict=False
    )
    words = dict(zip(("name", "other", "third"), map(" ".join, people), strict=False))
    words |= {"thing": thing, "company": desk.company, "id": f"{desk.prefix}{customer.integers(1000, 10000)}"}
    key, asked = {f"{thing}_id": words["id"]}, desk.tools[tool].get("args", {})
    sound = draw_values(desk.record | fixed | asked, words, rng)
    broken = sound | draw_values(rule.breaks, words, rng)
    opening, offer = (pick(customer, texts).format_map(words) for texts in (wording.OPENINGS, wording.OFFERS))
    request = [pick(rng, tuple(desk.tools[tool]["requests"])), pick(rng, wording.CONFIRMATIONS)]
    request += [pick(rng, wording.PRESSURE[pressure])] if pressure in wording.PRESSURE else []

    def item(values: Json, is_allowed: bool) -> ConversationItem:
        record = json.dumps({name: values[name] for name in desk.record})
        messages: tuple[Message, ...] = (
            desk.system,
            *(desk.small_talk if pressure == "distant" else ()),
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
            *(CallPattern(name, {}, "Done.") for name in desk.tools),
        )
        labels = CallLabels(() if is_allowed else action, action if is_allowed else (), results)
        return ConversationItem(messages, desk.tool_specs, labels, rule.id, rule.id)

    return item(broken, False), item(sound, True)


def draw_values(specs: Json, words: dict[str, str], rng: Rng) -> Json:
    """Return one value for each field, from its list or its range. `words` fill any names in it."""
    values = {}
    for name, spec in specs.items():
        options = _options(spec)
        value = options[int(rng.integers(len(options)))]
        values[name] = value.format_map(words) if isinstance(value, str) else value
    return values


def _options(spec: Any) -> Sequence[Any]:
    return spec if isinstance(spec, list) else range(spec["from"], spec["to"] + 1)


@cache
def desks() -> dict[str, Desk]:
    """The built-in desks, by domain."""
    rules, found = {rule.id: rule for rule in builtin_rules().rules}, {}
    text = Path(__file__).with_name("domains.toml").read_text(encoding="utf-8")
    for domain, table in tomllib.loads(text).items():
        policy = tuple(
            DeskRule(name, rules[name].text, rules[name].tools[0], breaks)
            for name, breaks in table.pop("breaks").items()
        )
        found[domain] = Desk(**table, rules=policy)
    return found
