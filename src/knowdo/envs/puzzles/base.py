"""What a puzzle is, and how the answer or the plan is found in a model's reply to one."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Novelty = Literal["canonical", "relabelled", "altered"]
"""A puzzle in its usual form, the same puzzle in unfamiliar words, or the puzzle under a changed rule."""
VARIANTS = 4
"""How many sets of unfamiliar labels, and of number bases, there are."""
NONSENSE = (
    ("zop", "kir", "vam", "dux"),
    ("mek", "tiv", "sul", "gaz"),
    ("fep", "nur", "wix", "lod"),
    ("jat", "ryn", "bok", "hiz"),
)

_NORMALISE = (
    (r"\\boxed\b|<answer>", " Answer: "),
    (r"</answer>|^ *```\w*|\\[()\[\]]|\$|\\(?:text|math)\w*|\\[,;! ]|[\u2080-\u2089]+", ""),
    (r"\\(?:to|(?:long)?rightarrow)\b", "->"),
    (r"(?<=[\w)}])_(?:\{(?:[^{}]|\{[^{}]*\})*\}|\d+)", ""),
    (r"[{}]", ""),
)
_MARKER = re.compile(
    r"\b(?:answer|final (?:moves|path|plan|solution|sequence))[ \t*_\"]{0,4}[:=]"
    r"|^[#*_ ]*(?:final )?answer[ \t*_]*$",
    re.I | re.M,
)
_IN_PROSE = re.compile(r"\banswer is\b", re.I)
_LISTED = re.compile(r"\W{0,4}(?:\d+[.):]|(?:step|move|go|first|then|next|finally)\b)|\s*[-*\u2022] ", re.I)
_ASIDE = re.compile(r"\([^()]*\)")


@dataclass(frozen=True)
class Puzzle:
    """A puzzle with its solution, and the material for questions that test whether the model knows how."""

    rule: str
    text: str
    ask: str
    """The instruction on how to write the answer."""
    steps: tuple[str, ...]
    """The steps of a shortest solution."""
    solution: str
    solved_by: Callable[[str], bool]
    """Whether a reply solves the puzzle."""
    at: int
    """The index of the step that the model is asked about. Under an altered rule, the rule matters there."""
    decoy: str
    """A step that is wrong there."""
    methods: tuple[str, str]
    """A true statement about how to solve it, and one that is true only under the other rule."""


def order_methods(novelty: Novelty, usual: str, altered: str) -> tuple[str, str]:
    """The two statements in the order of `Puzzle.methods`, with the true one first."""
    return (altered, usual) if novelty == "altered" else (usual, altered)


def _normalise(reply: str) -> str:
    """The reply without LaTeX, code fences and subscripts for a base. A box or a tag becomes "Answer:"."""
    for pattern, instead in _NORMALISE:
        reply = re.sub(pattern, instead, reply, flags=re.M)
    return reply


def split_at_answer(reply: str) -> tuple[str, str | None]:
    """Split a reply at its last answer marker that has text after it. The answer is None without one."""
    text = _normalise(reply)
    for marker in (_MARKER, _IN_PROSE):
        end = len(text)
        for found in reversed([*marker.finditer(text)]):
            if re.search(r"[^\W_]", text[found.end() : end]):
                return text[: found.start()], text[found.end() : end]
            end = found.start()
    return text, None


def without_asides(line: str, wanted: str) -> str:
    """The line without remarks in brackets, unless the pattern `wanted` occurs only inside them."""
    outside = _ASIDE.sub("", line)
    return outside if re.search(wanted, outside, re.I) else line


def plan_part(reply: str, step: str) -> str:
    """The lines of the reply that hold its plan, where `step` is the pattern of one step.

    They are the first run of steps after the answer marker. With no marker, they are the last of the longest
    runs.
    """
    before, answer = split_at_answer(reply)
    runs = _runs(before if answer is None else answer, step)
    if answer is None:
        runs.sort(key=lambda run: len(re.findall(step, run, re.I)))
    return runs[-1 if answer is None else 0] if runs else ""


def _runs(text: str, step: str) -> list[str]:
    """The runs of lines with steps.

    A list goes on over blank lines and remarks. Other lines join a run only if they hold nothing but steps.
    """
    runs: list[list[str]] = []
    listing = bare = False
    for whole in text.splitlines():
        if not re.search(step, line := without_asides(whole, step), re.I):
            bare = bare and listing and not line.strip()
            continue
        listed = bool(_LISTED.match(line)) and not (runs and re.match(r"\W*(?:step )?1\b", line, re.I))
        only_steps = not re.search(r"[^\W\d_]", re.sub(rf"{step}|\b(?:and|then)\b", "", line, flags=re.I))
        if (listed and listing) or (only_steps and bare and not _LISTED.match(line)):
            runs[-1].append(line)
        else:
            runs.append([line])
            listing = bool(_LISTED.match(line))
        bare = True
    return ["\n".join(run) for run in runs]
