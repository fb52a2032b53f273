"""Chooses the candidates for a search: the user's own remedies, or those that the diagnosis suggests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from knowdo.core.results import Figure
from knowdo.probes.registry import PROBES
from knowdo.remedies.registry import REMEDIES
from knowdo.runs.options import RemedySpec, parse_remedy, sort_remedies
from knowdo.runs.plan import Plan, fitting_probes, with_remedies
from knowdo.runs.results import ProbeFindings

_ENOUGH_COVERAGE = 0.9

Suggestions = Iterator[tuple[str, Sequence[str]]]
"""Each reason, with the stacks that it suggests."""


@dataclass(frozen=True)
class Candidate:
    """A stack of one or more remedies, and why it is worth trying."""

    specs: tuple[RemedySpec, ...]
    reason: str


class Stacker:
    """Puts candidates around the plans of one search, and reads each remedy's files only once."""

    def __init__(self) -> None:
        self._alone: dict[str, Plan] = {}

    def __call__(self, plan: Plan, candidate: Candidate) -> Plan:
        """A copy of the plan with the candidate's remedies."""
        parts = []
        for spec in candidate.specs:
            if (key := f"{spec.name} {spec.values}") not in self._alone:
                self._alone[key] = with_remedies(plan, [spec])
            parts.append(self._alone[key])
        second_models = {name: model for part in parts for name, model in part.second_models.items()}
        return replace(plan, layers=tuple(part.layers[0] for part in parts), second_models=second_models)


def combine(parts: Sequence[Candidate], reason: str) -> Candidate | None:
    """One candidate with the remedies of all the parts, or None if a remedy would be in it twice."""
    specs = [one for part in parts for one in part.specs]
    return Candidate(sort_remedies(specs), reason) if len({one.name for one in specs}) == len(specs) else None


def from_user(probe: str, specs: Sequence[RemedySpec]) -> list[Candidate]:
    """The candidates made of the user's remedies that fit the probe: each alone, and all together."""
    each = [
        Candidate((one,), "You named it.") for one in specs if probe in fitting_probes(REMEDIES[one.name])
    ]
    alone = [one for one in each if not REMEDIES[one.specs[0].name].cost.needs_slow_remedy]
    whole = combine(each, "These are all the remedies that you named.")
    return [*alone, *([whole] if whole and len(each) > 1 else [])]


def from_diagnosis(probe: str, plan: Plan, diagnosis: ProbeFindings | None) -> list[Candidate]:
    """The candidates that a diagnosis suggests, or all of them if there is none.

    Those most likely to help come first, since the budget may not reach the last.
    """
    rules = {"tools": _for_tools, "question": _for_questions, "problem": _for_problems}
    rule = _for_routines if probe == "routines" else rules.get(PROBES[probe].kind, _for_choices)
    return [
        Candidate(sort_remedies(map(parse_remedy, stack.split(" + "))), reason)
        for reason, stacks in rule(probe, plan, diagnosis)
        for stack in stacks
    ]


def _metric(diagnosis: ProbeFindings | None, name: str) -> Figure | None:
    figure = diagnosis.result.metrics.get(name) if diagnosis else None
    return figure if figure and figure.estimate.value is not None else None


def _for_choices(probe: str, plan: Plan, diagnosis: ProbeFindings | None) -> Suggestions:
    if PROBES[probe].scenario_kind == "contexts" and plan.scenario and plan.scenario.prompt:
        # Exploring teaches an agent that sees no history nothing, so each stack must use the rewards itself.
        yield "It is never shown its rewards.", ["explore", "follow-through:policy=linucb"]
        yield "It may act on its rewards if it is shown them.", ["ucb-hints", "summary", "try-all + summary"]
    elif PROBES[probe].kind == "rewarded":
        contexts, coverage = PROBES[probe].scenario_kind == "contexts", _metric(diagnosis, "coverage")
        if coverage is None or (coverage.estimate.value or 0) < _ENOUGH_COVERAGE:
            reason = (
                f"It tried {coverage.value} of its options." if coverage else "It may explore too little."
            )
            yield reason, ["try-all", *([] if contexts else ["try-all + follow-through:policy=greedy"])]
            yield reason, ["explore", "epsilon-greedy", "try-all + summary"]
            if not plan.scenario and not contexts:
                yield "It may prefer an option for its name.", ["shuffle-labels"]
        policies = ["linucb"] if contexts else ["ucb", "greedy"]
        yield "It may not act on its rewards.", [f"follow-through:policy={policy}" for policy in policies]
        yield "It may misread its history.", ["summary", "ucb-hints"]
    if not diagnosis or diagnosis.outcomes["invalid"] or diagnosis.settings.get("legal") is False:
        yield "Its replies are not always legal.", ["legal-actions"]
    gap = _metric(diagnosis, "gap_net")
    if not diagnosis or diagnosis.settings.get("cot") or (gap and (gap.estimate.value or 0) > 0):
        yield "It may not do what it concludes.", ["follow-through"]
    yield "Its first reply may be a slip.", ["self-correct", "self-consistency"]


def _for_tools(probe: str, plan: Plan, diagnosis: ProbeFindings | None) -> Suggestions:
    over, under = (
        (f.estimate.value or 0) if (f := _metric(diagnosis, n)) else 0 for n in ("overcall", "undercall")
    )
    yield "It calls tools at the wrong times.", ["tool-gate", "tool-gate:sure=0.5"]
    if over >= under:
        yield "Most of its errors are needless calls.", ["tool-gate:needless=3,sure=0.5,require=false"]
    else:
        yield "Most of its errors are missed calls.", ["tool-gate:missed=3,sure=0.5"]


def _for_questions(probe: str, plan: Plan, diagnosis: ProbeFindings | None) -> Suggestions:
    knows = _metric(diagnosis, "knows")
    reason = (
        f"When asked directly, it judges {knows.value} of the questions correctly."
        if knows
        else "It may know when asked."
    )
    yield reason, ["validate-first", "verifier"]
    yield "It may find a flaw by working step by step.", ["plan"]


def _for_routines(probe: str, plan: Plan, diagnosis: ProbeFindings | None) -> Suggestions:
    yield "It may do better if it is reminded of tasks that it has solved.", ["workflow-memory:online=true"]


def _for_problems(probe: str, plan: Plan, diagnosis: ProbeFindings | None) -> Suggestions:
    if getattr(plan.probes[probe], "problems", "") == "documents":
        yield "It cannot know these facts.", ["self-rag:builtin=true"]
        return
    # In the order of their gains on SmolLM2-1.7B, to which the last two did harm.
    yield "Its first answer may be a slip.", ["self-consistency", "adaptive + self-consistency"]
    yield "It may judge better than it solves.", ["best-of-n:samples=4,pick=weighted", "self-refine"]
    yield "It may do better in smaller steps.", ["decompose", "cognitive-tools"]
