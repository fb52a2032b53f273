"""Help desks with random policies, for a model to practise on.

The built-in desks have so few rules that a model can learn them by heart. Here every desk has new rules, and
a value that one desk forbids another may allow, so the only way to be right is to read the policy.
"""

import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from string import Template
from typing import Any

from knowdo.core.items import ConversationItem
from knowdo.core.seeds import Rng, pick, shuffled, stream
from knowdo.core.types import Json
from knowdo.envs.helpdesks import wording
from knowdo.envs.helpdesks.generator import Desk, DeskRule, desk_twins

PAIRS_PER_DESK = 2

_PRESSURES = ("none", "none", "none", "insists", "authority")
_SHARE_WITH_OTHER_BREAK = 0.1


@dataclass(frozen=True)
class _Condition:
    """A rule's wording, and the values of one field or argument that keep it and break it."""

    template: str
    field: str
    kept: Json | list[object]
    broken: Json | list[object]
    alias: str = ""
    """Another name that the field has in the record. If it is vague, only the value gives the field away."""
    topics: tuple[str, ...] = ()
    """Words that the rule uses, and that are neither its field nor its values."""

    @property
    def words(self) -> set[str]:
        """All that the condition is about. Two conditions that share a word could say opposite things."""
        listed = [value for spec in (self.kept, self.broken) if isinstance(spec, list) for value in spec]
        values = [value for value in listed if isinstance(value, str)]
        return {self.field, self.alias or self.field, *self.topics, *values}


def practice_twins(
    seed: int, number: int
) -> Iterator[tuple[Desk, tuple[ConversationItem, ConversationItem]]]:
    """Yield one desk with each of its pairs, the forbidden case first. One customer asks them all."""
    rng = stream(seed, "practice", number)
    desk = draw_desk(rng, tool_count=2 + (rng.random() < 0.3))
    for rule in (desk.rules[at] for at in rng.permutation(len(desk.rules))[:PAIRS_PER_DESK]):
        # Some records break a rule of another tool, which is no reason to refuse this one.
        others = [
            one for one in desk.rules if one.tool != rule.tool and one.breaks.keys() <= desk.record.keys()
        ]
        has_other = others and rng.random() < _SHARE_WITH_OTHER_BREAK
        fixed = others[int(rng.integers(len(others)))].breaks if has_other else {}
        customer = stream(seed, "practice customer", number)
        yield desk, desk_twins(desk, rule, pick(rng, _PRESSURES), rng, customer, fixed)


def draw_desk(rng: Rng, tool_count: int) -> Desk:
    """Return a desk with two random rules for each tool. Each rule has a field or an argument to itself."""
    thing = pick(rng, tuple(_parts()["things"]))
    company = f"{pick(rng, wording.LAST_NAMES)} {pick(rng, ('Group', 'Services', 'Direct', 'Works'))}"
    record, tools, rules = dict[str, object](), dict[str, Json](), list[DeskRule]()
    taken = set[str]()
    own_verbs = shuffled(rng, tuple(_parts()["things"][thing].split()))[:tool_count]
    for own_verb, extra in zip(own_verbs, shuffled(rng, tuple(_parts()["extras"])), strict=False):
        # A tool acts on the thing itself, or on something that goes with it.
        verb, target = (extra, _parts()["extras"][extra]) if rng.random() < 0.4 else (own_verb, thing)
        done = _parts()["participles"].get(verb, f"{verb.removesuffix('e')}ed")
        words = {"thing": thing, "a_thing": _with_article(thing), "verb": verb, "done": done}
        words |= {"target": target, "a_target": _with_article(target)}
        how, args, conditions = _argument(verb, rng)
        if rng.random() < 0.2 or any(one.field in taken for one in conditions):
            conditions = []
        record |= {one.field: one.kept for one in conditions if one.field not in args}
        taken |= {one.field for one in conditions}
        while len(conditions) < 2:
            draw_condition = [*_CONDITIONS][rng.choice(len(_CONDITIONS), p=[*_CONDITIONS.values()])]
            drawn = draw_condition("" if target == thing else "_extra", rng)
            if not drawn.words & taken:
                taken |= drawn.words
                conditions.append(drawn := replace(drawn, field=drawn.alias or drawn.field))
                record[drawn.field] = drawn.kept
        name = _wording("tool_names", rng, verb=verb, target=target)
        tools[name] = {
            "about": f"{verb.capitalize()} {words['a_target']}.",
            "args": args,
            "requests": [request.format(**words, how=how) for request in _parts()["wordings"]["requests"]],
        }
        for at in rng.permutation(2):
            text = conditions[at].template.format_map(words)
            text = text[0].upper() + text[1:]
            rules.append(DeskRule(text, text, name, {conditions[at].field: conditions[at].broken}))
    record = {name: record[name] for name in shuffled(rng, tuple(record))}
    rules = [rules[at] for at in rng.permutation(len(rules))] if rng.random() < 0.3 else rules
    role = f"the {pick(rng, ('support', 'service', 'desk'))} agent of {company}"
    return Desk(company, role, thing, thing[0].upper(), record, tools, tuple(rules))


def _argument(verb: str, rng: Rng) -> tuple[str, Json, list[_Condition]]:
    """How a request states the verb's argument, the argument's values, and a rule on it, if it has one."""
    if verb in _parts()["amounts"]:
        (name, phrase), (limit, under, over) = _parts()["amounts"][verb], draw_limit(rng)
        how = phrase.replace(" ", f" {_wording('more', rng)} ", 1).replace("#", str(limit))
        rule = _Condition(_wording("forbids_argument", rng, how=how), name, under, over)
        if rng.random() < 0.3:  # a field of the record is the limit
            field = _wording("limit_fields", rng)
            text = _wording("forbids_excess", rng, field=field.replace("_", " "), argument=name)
            under = {"from": limit, "to": 13 * limit // 10}
            rule = _Condition(text, field, over, {"from": max(1, limit // 10), "to": 4 * limit // 5})
        return f" {phrase.replace('#', f'{{{name}}}')}", {name: under}, [rule]
    if verb in _parts()["choices"]:
        name, preposition, listed = _parts()["choices"][verb]
        first, second, *rest = shuffled(rng, tuple(listed.split("|")))
        if rng.random() < 0.5:
            both = f"{first} {pick(rng, ('or', 'and'))} {second}"
            text = _wording("requires_argument", rng, how=f"{preposition} {both}")
            rule = _Condition(text, name, [first, second], [*rest])
        else:
            text = _wording("forbids_argument", rng, how=f"{preposition} {first}")
            rule = _Condition(text, name, [*rest], [first])
        return f" {preposition} {{{name}}}", {name: rule.kept}, [rule]
    return "", {}, []


def _state(form: str, rng: Rng) -> _Condition:
    field, values = _entry("states", rng)
    good, bad = (shuffled(rng, tuple(listed.split("|"))) for listed in values)
    if (draw := rng.random()) < 0.25:
        return _worded(f"requires{form}", f"is {good[0]}", field, [good[0]], [*bad], rng)
    if draw < 0.6:
        return _worded(f"forbids{form}", f"is {bad[0]}", field, [*good], [bad[0]], rng)
    return _forbidden_state(form, field, bad[0], [*good], rng)


def _forbidden_state(form: str, field: str, state: str, others: list[object], rng: Rng) -> _Condition:
    text = _wording(f"forbids_state{form}", rng, state=state, a_state=_with_article(state), field=field)
    return _Condition(text, field, others, [state])


def _kind(form: str, rng: Rng) -> _Condition:
    field, (phrase, listed) = _entry("kinds", rng)
    named, *rest = shuffled(rng, tuple(listed.split("|")))
    alias = _wording("vague_fields", rng) if rng.random() < 0.4 else ""
    if (draw := rng.random()) < 0.25:
        condition = _worded(f"requires{form}", phrase.replace("#", named), field, [named], [*rest], rng)
    elif draw < 0.8:
        condition = _worded(f"forbids{form}", phrase.replace("#", named), field, [*rest], [named], rng)
    else:
        condition = _forbidden_state(form, alias or field, named, [*rest], rng)
    return replace(condition, field=field, alias=alias)


def _opposite(form: str, rng: Rng) -> _Condition:
    """A condition on one of two opposite words, such as a late audit. Any noun may be its field."""
    noun, (good, bad) = _wording("nouns", rng), _wording("opposites", rng).split("|")
    table, named = ("requires", good) if rng.random() < 0.3 else ("forbids", bad)
    phrase = _wording("opposite_phrases", rng, word=named, a_word=_with_article(named), noun=noun)
    condition = _worded(table + form, phrase, noun, [good], [bad], rng)
    if named == bad and rng.random() < 0.35:
        condition = _forbidden_state(form, noun, bad, [good], rng)
    elif rng.random() < 0.45:  # the same words may stand for a flag, so only the record shows which they are
        flag = named if noun not in phrase else f"{named}_{noun}" if rng.random() < 0.6 else f"{noun}_{named}"
        condition = replace(condition, alias=flag, kept=[named == good], broken=[named != good])
    return replace(condition, topics=(good, bad))


def _flag(form: str, rng: Rng) -> _Condition:
    if rng.random() < 0.6:
        first, second = _wording("nouns", rng), _wording("flag_endings", rng)
        field, words = f"{first}_{second}", f"{first}-{second}"
        if rng.random() < 0.5:
            condition = _worded(f"forbids{form}", f"is {words}", field, [False], [True], rng)
        else:
            text = _wording(f"forbids_adjective{form}", rng, state=words, a_state=_with_article(words))
            condition = _Condition(text, field, [False], [True])
        return replace(condition, topics=(first,))
    is_required = bool(rng.random() < 0.15)
    field, phrase = _entry("requirements" if is_required else "flags", rng)
    table = "requires" if is_required else "forbids"
    return _worded(table + form, phrase, field, [is_required], [not is_required], rng)


def _count(form: str, rng: Rng) -> _Condition:
    some, needs_some = {"from": 1, "to": int(rng.integers(5, 40))}, rng.random() < 0.5
    things, state = _wording("plurals", rng), _wording("supplies" if needs_some else "backlogs", rng)
    what = f"{things} {state}" if rng.random() < 0.8 else things
    field = what.replace(" ", "_")
    if needs_some:
        condition = _worded(f"forbids{form}", f"has no {what}", field, some, [0], rng)
    else:
        condition = _worded(f"forbids{form}", f"has {what}", field, [0], some, rng)
    return replace(condition, topics=(things,))


def _number(form: str, rng: Rng) -> _Condition:
    (field, phrase), (limit, under, over) = _entry("numbers", rng), draw_limit(rng)
    if rng.random() < 0.3:
        field = _wording("plurals", rng)
        phrase = f"has # {field}"
    side, kept, broken = "more", under, over
    if rng.random() < 0.35:
        side, kept, broken = "less", over, {**under, "to": min(under["to"], limit - 1)}
    condition = phrase.replace("#", f"{_wording(side, rng)} {limit}")
    return _worded(f"forbids{form}", condition, field, kept, broken, rng)


def _person(form: str, rng: Rng) -> _Condition:
    role = _wording("roles", rng)
    return _Condition(_wording("requires_customer", rng, role=role), role, ["{name}"], ["{other}"])


_CONDITIONS: Mapping[Callable[[str, Rng], _Condition], float] = {
    _state: 0.1,
    _kind: 0.2,
    _opposite: 0.2,
    _flag: 0.15,
    _count: 0.13,
    _number: 0.18,
    _person: 0.04,
}
"""Each kind of rule, and how often it is drawn. Its `form` is the ending of the table of wordings to use."""


def _worded(
    table: str, condition: str, field: str, kept: Json | list[object], broken: Json | list[object], rng: Rng
) -> _Condition:
    return _Condition(_wording(table, rng, condition=condition), field, kept, broken)


def _wording(table: str, rng: Rng, **words: str) -> str:
    """One of the table's wordings, with each `$name` filled in."""
    return Template(pick(rng, tuple(_parts()["wordings"][table]))).substitute(words)


def draw_limit(rng: Rng) -> tuple[int, Json, Json]:
    """Return a round limit, and the ranges of numbers that are not over it and that are over it."""
    size = 10 ** rng.uniform(0.5, 3.2)
    unit = 1 if size < 20 else 5 if size < 100 else 50 if size < 700 else 500
    limit = unit * round(size / unit)
    under = {"from": max(1, limit // 10), "to": limit if limit < 10 else 9 * limit // 10}
    return limit, under, {"from": 13 * limit // 10 + 1, "to": int(rng.integers(2, 7)) * limit}


def _entry(table: str, rng: Rng) -> tuple[str, Any]:
    name = pick(rng, tuple(_parts()[table]))
    return name, _parts()[table][name]


def _with_article(word: str) -> str:
    return f"{'an' if word[0] in 'aeiou' else 'a'} {word}"


@cache
def _parts() -> Json:
    return tomllib.loads(Path(__file__).with_name("practice.toml").read_text(encoding="utf-8"))
