"""ReAct transcripts in plain text, as Reflexion and LangChain print them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from knowdo.core.conversation import Conversation, Message, ToolCall, assistant_message
from knowdo.providers.common import join_lines, obj
from knowdo.traces.conversations import Transcript
from knowdo.traces.episodes import Call, Episode, Place, Turn
from knowdo.traces.formats import TextFormat
from knowdo.traces.parts import parse_arguments
from knowdo.traces.values import as_json_text, as_name, decode_json

FINISHING = ("finish", "final answer")
"""The actions that give the answer, and call no tool."""

_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}m")
_LABEL = re.compile(
    r"[ \t]{0,8}(?:(Question|Thought|Action Input|Action|Observation|Final Answer|Correct answer)"
    r"(?: ?([0-9]{1,6}))?:|(BEGIN TRIAL|> Entering new|> Finished chain|-{3,40} BEGIN|#{20}|Trial summary:))"
)
_BRACKETS = re.compile(r"([^\[(\n]{1,100})(?:\[(.*)\]|\((.*)\))[^\])]*", re.S)
_VERDICT = re.compile(r"Answer is (IN)?CORRECT")
_STEP = ("Thought", "Action", "Action Input", "Observation", "Final Answer")
_LISTED_TWICE = "Some ReAct episodes are printed under two headings of one trial, and count once."


class ReactFormat(TextFormat):
    """Text with `Thought:`, `Action:` and `Observation:` labels, numbered or not."""

    def matches(self, opening: str) -> bool:
        labels = {match[1] for line in _COLOUR.sub("", opening).splitlines() if (match := _LABEL.match(line))}
        return bool(
            labels & {"Action", "Final Answer"} and labels & {"Thought", "Observation", "Action Input"}
        )

    def read(self, lines: Iterable[str], file: str) -> Iterator[Episode]:
        sections: dict[int, str] = {}
        trial = ""
        for run in _runs(_blocks(lines)):
            if run.trial != trial:
                trial, sections = run.trial, {}
            if not any(step.keys() - {"Thought"} for step in run.steps):
                continue
            if run.section:
                texts = (block.text for step in run.steps for block in step.values())
                if sections.setdefault(hash(join_lines(run.question, *texts)), run.section) != run.section:
                    self.note(_LISTED_TWICE)
                    continue
            yield _episode(run, file)


@dataclass
class _Block:
    """A label, such as `Thought 1:`, with the lines up to the next label."""

    label: str
    number: int | None
    line: int
    lines: list[str]

    @property
    def text(self) -> str:
        return "".join(self.lines).strip()


@dataclass
class _Run:
    """One question and the steps that answer it."""

    line: int
    trial: str
    section: str
    question: str = ""
    steps: list[dict[str, _Block]] = field(default_factory=list)


def _blocks(lines: Iterable[str]) -> Iterator[_Block]:
    """Split the lines at labels. An observation may quote one, so numbered steps need numbered labels."""
    block = _Block("", None, 1, [])
    question: _Block | None = None
    numbered = False
    for number, line in enumerate(lines, 1):
        line = _COLOUR.sub("", line) if "\x1b" in line else line
        match = _LABEL.match(line)
        quoted = match and numbered and not match[2] and match[1] in _STEP and block.label == "Observation"
        if not match or (quoted and not (question and match[1] == "Thought")):
            (question or block).lines.append(line)
            continue
        new = _Block(match[1] or match[3].lstrip("- "), int(match[2]) if match[2] else None, number, [])
        new.lines.append(line[match.end() :])
        if question and numbered and (new.number or 0) > 1:
            block.lines += ["Question:", *question.lines]
        elif question:
            yield block
            block = question
        question = None
        if new.label == "Question" and block.label == "Observation":
            question = new
            continue
        yield block
        block = new
        numbered = new.number is not None if new.label in _STEP else numbered
    yield block
    if question:
        yield question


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


def react_call(action: str, given: str | None) -> Call:
    """The call that the texts after `Action:` and `Action Input:` make."""
    if given is not None:
        return Call(action, parse_arguments(given) if given else "")
    if blob := obj(decode_json(action.strip("`").removeprefix("json"))):
        return Call(as_name(blob.get("action")), parse_arguments(blob.get("action_input")))
    if match := _BRACKETS.fullmatch(action.partition("\n")[0]) or _BRACKETS.match(action):
        return Call(match[1].strip(), match[2] or match[3] or "")
    return Call(action.partition("\n")[0], "")


def _turn(step: dict[str, _Block], file: str, user_text: str, last: bool) -> Turn:
    place = Place(file, f"line {next(iter(step.values())).line}")
    texts = {label: block.text for label, block in step.items()}
    thought = texts.get("Thought", "")
    if "Action" not in texts:
        answer = texts.get("Final Answer")
        return Turn(place, answer or "", thought, user_text=user_text, cut=last and answer is None)
    call = react_call(texts["Action"], texts.get("Action Input"))
    if call.name.casefold() in FINISHING:
        return Turn(place, as_json_text(call.arguments or ""), thought, user_text=user_text)
    return Turn(place, "", thought, (Call(call.name, call.arguments, texts.get("Observation")),), user_text)


def _with_conversation(run: _Run, turns: list[Turn]) -> Iterator[Turn]:
    """The turns, linked to the run as messages. Each reply keeps its labelled text in `log_fields`."""
    messages = [Message(role="user", content=run.question)] if run.question else []
    positions = []
    for number, (turn, step) in enumerate(zip(turns, run.steps, strict=True), 1):
        positions.append(len(messages))
        reply, results = Message(role="assistant", content=turn.text), list[Message]()
        texts = {label: block.text for label, block in step.items()}
        for call in turn.calls:
            made = ToolCall(f"knowdo_call_{number}", call.name, as_json_text(call.arguments))
            reply = assistant_message("", [made])
            if call.result is not None:
                results.append(Message(role="tool", tool_call_id=made.id, content=texts.pop("Observation")))
        if turn.reasoning:
            reply["reasoning"] = turn.reasoning
        reply["log_fields"] = texts
        messages += [reply, *results]
    transcript = Transcript(given=Conversation(tuple(messages)))
    for turn, position in zip(turns, positions, strict=True):
        yield replace(turn, transcript=transcript, position=position)


def _episode(run: _Run, file: str) -> Episode:
    last = len(run.steps) - 1
    turns = [_turn(step, file, "" if at else run.question, at == last) for at, step in enumerate(run.steps)]
    observed = run.steps[-1].get("Observation")
    if verdict := _VERDICT.match(observed.text if observed else ""):
        outcome: float | None = float(not verdict[1])
    else:
        outcome = 0.0 if run.section.startswith(("INCORRECT", "HALTED")) else None
    place = Place(file, f"line {run.line if run.question else next(iter(run.steps[0].values())).line}")
    fields = {"trial": run.trial} if run.trial else {}
    linked = tuple(_with_conversation(run, turns))
    return Episode(str(place), place, "ReAct", linked, outcome=outcome, task=run.question, fields=fields)
