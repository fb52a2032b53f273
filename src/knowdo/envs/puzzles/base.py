"""What every family of puzzles gives, and how a reply's answer and plan are read."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Novelty = Literal["canonical", "relabelled", "altered"]
VARIANTS = 4
"""Sets of new labels, and of new bases."""
NONSENSE = (
    ("zop", "kir", "vam", "dux"),
    ("mek", "tiv", "sul", "gaz"),
    ("fep", "nur", "wix", "lod"),
    ("jat", "ryn", "bok", "hiz"),
)


@dataclass(frozen=True)
class Puzzle:
    rule: str
    text: str
    ask: str
    steps: tuple[str, ...]
    """Of a shortest solution."""
    solution: str
    solved_by: Callable[[str], bool]
    at: int
    """The step that is asked about. Under an altered rule, it is one at which the rule matters."""
    decoy: str
    """A step that is wrong there."""
    methods: tuple[str, str]
    """A true statement of how to go about it, and one that belongs to the other rule."""


def methods(novelty: Novelty, usual: str, altered: str) -> tuple[str, str]:
    return (altered, usual) if novelty == "altered" else (usual, altered)


_PLAINER = (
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


def plain(reply: str) -> str:
    """Without LaTeX, fences and the subscripts that name a base. A box or a tag becomes a marker."""
    for pattern, instead in _PLAINER:
        reply = re.sub(pattern, instead, reply, flags=re.M)
    return reply


def parted(reply: str) -> tuple[str, str | None]:
    """The plain text before the last marker of an answer that anything follows, and the text after it."""
    text = plain(reply)
    for marker in (_MARKER, _IN_PROSE):
        end = len(text)
        for found in reversed([*marker.finditer(text)]):
            if re.search(r"[^\W_]", text[found.end() : end]):
                return text[: found.start()], text[found.end() : end]
            end = found.start()
    return text, None


def without_asides(line: str, wanted: str) -> str:
    """What stands in brackets is a remark, unless nothing that is `wanted` stands outside them."""
    outside = _ASIDE.sub("", line)
    return outside if re.search(wanted, outside, re.I) else line


def plan_part(reply: str, step: str) -> str:
    """The answer's first run of lines with the pattern `step`; with no marker, the last of the longest."""
    before, answer = parted(reply)
    runs = _runs(before if answer is None else answer, step)
    if answer is None:
        runs.sort(key=lambda run: len(re.findall(step, run, re.I)))
    return runs[-1 if answer is None else 0] if runs else ""


def _runs(text: str, step: str) -> list[str]:
    """A list goes on over blank lines and remarks. Other lines join only if they hold nothing but steps."""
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
