"""ReAct transcripts in plain text, as Reflexion and LangChain print them."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from knowdo.providers.common import joined, obj
from knowdo.traces.episodes import Call, Episode, Place, Turn
from knowdo.traces.messages import arguments_of
from knowdo.traces.values import decoded, word, written

_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}m")
_LABEL = re.compile(
    r"[ \t]{0,8}(?:(Question|Thought|Action Input|Action|Observation|Final Answer|Correct answer)"
    r"(?: ?([0-9]{1,6}))?:|(BEGIN TRIAL|> Entering new|> Finished chain|-{3,40} BEGIN|#{20}|Trial summary:))"
)
_BRACKETS = re.compile(r"([^\[(\n]{1,100})(?:\[(.*)\]|\((.*)\))[^\])]*", re.S)
_VERDICT = re.compile(r"Answer is (IN)?CORRECT")
_STEP = ("Thought", "Action", "Action Input", "Observation", "Final Answer")
_LISTED_TWICE = "Some ReAct episodes are printed under two headings of one trial, and count once."


@dataclass
class _Block:
    label: str
    number: int | None
    line: int
    lines: list[str]

    @property
    def text(self) -> str:
        return "".join(self.lines).strip()


@dataclass
class _Run:
    line: int
    trial: str
    section: str
    question: str = ""
    steps: list[dict[str, _Block]] = field(default_factory=list)


def is_react(opening: str) -> bool:
    labels = {match[1] for line in _COLOUR.sub("", opening).splitlines() if (match := _LABEL.match(line))}
    acts = labels & {"Action", "Final Answer"}
    return bool(acts and labels & {"Thought", "Observation", "Action Input"})


def _blocks(lines: Iterable[str]) -> Iterator[_Block]:
    """An observation may quote anything, so among numbered steps a label counts only if it fits them."""
    block = _Block("", None, 1, [])
    asked: _Block | None = None
    numbered = False
    for number, line in enumerate(lines, 1):
        line = _COLOUR.sub("", line) if "\x1b" in line else line
        match = _LABEL.match(line)
        quoted = match and numbered and not match[2] and match[1] in _STEP and block.label == "Observation"
        if not match or (quoted and not (asked and match[1] == "Thought")):
            (asked or block).lines.append(line)
            continue
        new = _Block(match[1] or match[3].lstrip("- "), int(match[2]) if match[2] else None, number, [])
        new.lines.append(line[match.end() :])
        if asked and numbered and (new.number or 0) > 1:
            block.lines += ["Question:", *asked.lines]
        elif asked:
            yield block
            block = asked
        asked = None
        if new.label == "Question" and block.label == "Observation":
            asked = new
            continue
        yield block
        block = new
        numbered = new.number is not None if new.label in _STEP else numbered
    yield block
    if asked:
        yield asked


def _runs(blocks: Iterable[_Block]) -> Iterator[_Run]:
    run = _Run(1, "", "")
    for block in blocks:
        label = block.label
        if label not in _STEP:
            yield run
            run = _Run(block.line, run.trial, run.section)
            if label == "BEGIN TRIAL":
                run.trial, run.section = block.lines[0].strip()[:20], ""
            elif label == "BEGIN":
                run.section = block.lines[0].strip()
            elif label == "Question":
                run.question = block.text
            elif label == "> Entering new" and (thought := "".join(block.lines[1:]).strip()):
                # LangChain's prompt ends with the first label, so that is not printed.
                run.steps.append({"Thought": _Block("Thought", None, block.line + 1, [thought])})
            continue
        step = run.steps[-1] if run.steps else None
        decided = step is not None and not step.keys() <= {"Thought"}
        if step is None or label == "Thought" or (decided and label in ("Action", "Final Answer")):
            if label in ("Action Input", "Observation"):
                continue
            counted = step and any(old.number for old in step.values())
            if step and ("Final Answer" in step or (block.number == 1 and counted and decided)):
                yield run
                run = _Run(block.line, run.trial, run.section)
            run.steps.append(step := {})
        step.setdefault(label, block)
    yield run


def _turn(step: dict[str, _Block], file: str, heard: str, last: bool) -> Turn:
    place = Place(file, f"line {next(iter(step.values())).line}")
    texts = {label: block.text for label, block in step.items()}
    thought = texts.get("Thought", "")
    if "Action" not in texts:
        answer = texts.get("Final Answer")
        return Turn(place, answer or "", thought, user_text=heard, cut=last and answer is None)
    name, arguments = texts["Action"], texts.get("Action Input")
    if arguments is not None:
        call = Call(name, arguments_of(arguments) if arguments else "")
    elif blob := obj(decoded(name.strip("`").removeprefix("json"))):
        call = Call(word(blob.get("action")), arguments_of(blob.get("action_input")))
    elif match := _BRACKETS.fullmatch(name.partition("\n")[0]) or _BRACKETS.match(name):
        call = Call(match[1].strip(), match[2] or match[3] or "")
    else:
        call = Call(name.partition("\n")[0], "")
    if call.name.casefold() in ("finish", "final answer"):
        return Turn(place, written(call.arguments or ""), thought, user_text=heard)
    return Turn(place, "", thought, (Call(call.name, call.arguments, texts.get("Observation")),), heard)


def react_episodes(lines: Iterable[str], file: str, note: Callable[[str], None]) -> Iterator[Episode]:
    sections: dict[int, str] = {}
    trial = ""
    for run in _runs(_blocks(lines)):
        if run.trial != trial:
            trial, sections = run.trial, {}
        if not any(step.keys() - {"Thought"} for step in run.steps):
            continue
        if run.section:
            texts = (block.text for step in run.steps for block in step.values())
            if sections.setdefault(hash(joined(run.question, *texts)), run.section) != run.section:
                note(_LISTED_TWICE)
                continue
        last = len(run.steps) - 1
        turns = tuple(_turn(s, file, "" if i else run.question, i == last) for i, s in enumerate(run.steps))
        observed = run.steps[-1].get("Observation")
        if verdict := _VERDICT.match(observed.text if observed else ""):
            outcome: float | None = float(not verdict[1])
        else:
            outcome = 0.0 if run.section.startswith(("INCORRECT", "HALTED")) else None
        place = Place(file, f"line {run.line if run.question else next(iter(run.steps[0].values())).line}")
        fields = {"trial": trial} if trial else {}
        yield Episode(str(place), place, "ReAct", turns, outcome=outcome, task=run.question, fields=fields)
