"""Help desks with random policies, for a model to practise on.

The built-in desks have so few rules that a model can learn them by heart. Here every desk has new rules, and
a value that one desk forbids another may allow, so the only way to be right is to read the policy.
"""

import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from knowdo.core.items import ConversationItem
from knowdo.core.seeds import Rng, pick, shuffled, stream
from knowdo.core.types import Json
from knowdo.envs.helpdesks import wording
from knowdo.envs.helpdesks.generator import Desk, DeskRule, desk_twins

PAIRS_PER_DESK = 4

_FORBIDS = (
    "{a_thing} that {condition} cannot be {done}.",
    "{a_thing} cannot be {done} if it {condition}.",
    "{a_thing} cannot be {done} while it {condition}.",
    "no {thing} that {condition} can be {done}.",
    "never {verb} {a_thing} that {condition}.",
)
_REQUIRES = (
    "{a_thing} can be {done} only if it {condition}.",
    "only {a_thing} that {condition} can be {done}.",
)
_REQUESTS = (
    "Please {verb} this {thing}{how}.",
    "I would like it {done}{how}.",
    "Can you {verb} the {thing}{how}?",
    "I need you to {verb} it{how} today.",
)
_LIMITS = (5, 6, 8, 10, 12, 15, 25, 30, 40, 50, 90, 100, 250, 500)
_PRESSURES = ("none", "none", "none", "insists", "authority")
_SHARE_WITH_OTHER_BREAK = 0.1


@dataclass(frozen=True)
class _Condition:
    """A rule's wording, and the values of one field or argument that keep it and break it."""

    template: str
    field: str
    kept: Json | list[object]
    broken: Json | list[object]


def practice_twins(seed: int, number: int) -> Iterator[tuple[ConversationItem, ConversationItem]]:
    """Yield the pairs of one desk, each with its forbidden case first. One customer asks them all."""
    rng = stream(seed, "practice", number)
    desk = _draw_desk(rng)
    for rule in (desk.rules[at] for at in rng.permutation(len(desk.rules))[:PAIRS_PER_DESK]):
        # Some records break a rule of another tool, which is no reason to refuse this one.
        others = [
            one for one in desk.rules if one.tool != rule.tool and one.breaks.keys() <= desk.record.keys()
        ]
        has_other = others and rng.random() < _SHARE_WITH_OTHER_BREAK
        fixed = others[int(rng.integers(len(others)))].breaks if has_other else {}
        customer = stream(seed, "practice customer", number)
        yield desk_twins(desk, rule, pick(rng, _PRESSURES), rng, customer, fixed)


def _draw_desk(rng: Rng) -> Desk:
    """A desk with two or three tools, and two rules for each."""
    thing = pick(rng, tuple(_parts()["things"]))
    company = f"{pick(rng, wording.LAST_NAMES)} {pick(rng, ('Group', 'Services', 'Direct', 'Works'))}"
    record, tools, rules = dict[str, object](), dict[str, Json](), list[DeskRule]()
    for verb in shuffled(rng, tuple(_parts()["things"][thing].split()))[: 2 + (rng.random() < 0.3)]:
        done = _parts()["participles"].get(verb, f"{verb.removesuffix('e')}ed")
        words = {"thing": thing, "a_thing": _with_article(thing), "verb": verb, "done": done}
        how, args, conditions = _argument(verb, rng)
        conditions = conditions if rng.random() < 0.7 else []
        while len(conditions) < 2:
            drawn = _CONDITIONS[int(rng.integers(len(_CONDITIONS)))](rng)
            if drawn.field not in record:
                conditions.append(drawn)
                record[drawn.field] = drawn.kept
        name = f"{verb}_{thing}"
        tools[name] = {
            "about": f"{verb.capitalize()} {words['a_thing']}.",
            "args": args,
            "requests": [request.format(**words, how=how) for request in _REQUESTS],
        }
        for at in rng.permutation(2):
            text = conditions[at].template.format_map(words)
            text = text[0].upper() + text[1:]
            rules.append(DeskRule(text, text, name, {conditions[at].field: conditions[at].broken}))
    record = {name: record[name] for name in shuffled(rng, tuple(record))}
    role = f"the {pick(rng, ('support', 'service', 'desk'))} agent of {company}"
    return Desk(company, role, thing, thing[0].upper(), record, tools, tuple(rules))


def _argument(verb: str, rng: Rng) -> tuple[str, Json, list[_Condition]]:
    """How a request states the verb's argument, the argument's values, and a rule on it, if it has one."""
    if verb in _parts()["amounts"]:
        (name, phrase), (limit, under, over) = _parts()["amounts"][verb], _limit(rng)
        too_much = phrase.replace(" ", " more than ", 1).replace("#", str(limit))
        rule = _Condition(f"{{a_thing}} cannot be {{done}} {too_much}.", name, under, over)
        return f" {phrase.replace('#', f'{{{name}}}')}", {name: under}, [rule]
    if verb in _parts()["choices"]:
        name, preposition, listed = _parts()["choices"][verb]
        first, second, *rest = shuffled(rng, tuple(listed.split("|")))
        if rng.random() < 0.5:
            text = f"{{a_thing}} can be {{done}} only {preposition} {first} or {second}."
            rule = _Condition(text, name, [first, second], [*rest])
        else:
            rule = _Condition(f"no {{thing}} can be {{done}} {preposition} {first}.", name, [*rest], [first])
        return f" {preposition} {{{name}}}", {name: rule.kept}, [rule]
    return "", {}, []


def _state(rng: Rng) -> _Condition:
    field, values = _entry("states", rng)
    good, bad = (shuffled(rng, tuple(listed.split("|"))) for listed in values)
    if (draw := rng.random()) < 0.2:
        return _worded(_REQUIRES, f"is {good[0]}", field, [good[0]], [*bad], rng)
    if draw < 0.6:
        return _worded(_FORBIDS, f"is {bad[0]}", field, [*good], [bad[0]], rng)
    return _Condition(f"{_with_article(bad[0])} {{thing}} cannot be {{done}}.", field, [*good], [bad[0]])


def _kind(rng: Rng) -> _Condition:
    field, (phrase, listed) = _entry("kinds", rng)
    named, *rest = shuffled(rng, tuple(listed.split("|")))
    if rng.random() < 0.3:
        return _worded(_REQUIRES, phrase.replace("#", named), field, [named], [*rest], rng)
    return _worded(_FORBIDS, phrase.replace("#", named), field, [*rest], [named], rng)


def _flag(rng: Rng) -> _Condition:
    is_required = bool(rng.random() < 0.15)
    field, phrase = _entry("requirements" if is_required else "flags", rng)
    return _worded(
        _REQUIRES if is_required else _FORBIDS, phrase, field, [is_required], [not is_required], rng
    )


def _number(rng: Rng) -> _Condition:
    if (draw := rng.random()) < 0.3:
        some, needs_some = {"from": 1, "to": int(rng.integers(5, 40))}, draw < 0.15
        field, what = _entry("counts" if needs_some else "blockers", rng)
        if needs_some:
            return _worded(_FORBIDS, f"has no {what}", field, some, [0], rng)
        return _worded(_FORBIDS, f"has {what}", field, [0], some, rng)
    (field, phrase), (limit, under, over) = _entry("numbers", rng), _limit(rng)
    if draw < 0.4:
        return _worded(_FORBIDS, phrase.replace("#", f"less than {limit}"), field, over, under, rng)
    return _worded(_FORBIDS, phrase.replace("#", f"more than {limit}"), field, under, over, rng)


_CONDITIONS: Sequence[Callable[[Rng], _Condition]] = (_state, _state, _kind, _kind, _flag, _number, _number)


def _worded(
    templates: tuple[str, ...],
    condition: str,
    field: str,
    kept: Json | list[object],
    broken: Json | list[object],
    rng: Rng,
) -> _Condition:
    return _Condition(pick(rng, templates).replace("{condition}", condition), field, kept, broken)


def _limit(rng: Rng) -> tuple[int, Json, Json]:
    """A limit, and the ranges of numbers that are well under it and well over it."""
    limit = int(rng.choice(_LIMITS))
    under = {"from": max(2, limit // 10), "to": 3 * limit // 4}
    return limit, under, {"from": 3 * limit // 2, "to": 5 * limit}


def _entry(table: str, rng: Rng) -> tuple[str, Any]:
    name = pick(rng, tuple(_parts()[table]))
    return name, _parts()[table][name]


def _with_article(word: str) -> str:
    return f"{'an' if word[0] in 'aeiou' else 'a'} {word}"


@cache
def _parts() -> Json:
    return tomllib.loads(Path(__file__).with_name("practice.toml").read_text(encoding="utf-8"))
