"""Reads the manual's pages: their code blocks, and the commands in those blocks."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUARD = "http://127.0.0.1:8400"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```\n", re.M | re.S)
_OUTPUT = re.compile(r"\n```text\n(.*?)^```\n", re.M | re.S)
_CAT = re.compile(r"\$\(cat (examples/\S+)\)")


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    place: str
    output: slice | None
    """Where the page shows this block's output, if a `text` block comes straight after it."""

    @property
    def file(self) -> str | None:
        """The file that the reader saves this block as, if its first line is a comment with that name."""
        named = re.match(r"# (\w+\.(?:py|toml))\n", self.code)
        return named[1] if named else None

    @property
    def status(self) -> int:
        """The exit status of its commands: 0, unless a comment names another."""
        named = re.search(r"# exits with status (\d)", self.code)
        return int(named[1]) if named else 0


def blocks(page: Path) -> Iterator[Block]:
    text = page.read_text(encoding="utf-8")
    for found in FENCE.finditer(text):
        line = text.count("\n", 0, found.start()) + 1
        shown = _OUTPUT.match(text, found.end())
        yield Block(found[1], found[2], f"{page.name}:{line}", slice(*shown.span(1)) if shown else None)


def commands(code: str, variables: dict[str, str]) -> Iterator[list[str]]:
    """The words of each command in a shell block. An assignment goes into `variables`."""
    for line in re.split(r"\n| && ", code.replace("\\\n", " ")):
        words = shlex.split(re.sub(r"\$(\w+)", lambda name: variables[name[1]], line), comments=True)
        words = [_CAT.sub(lambda cat: (ROOT / cat[1]).read_text(encoding="utf-8").strip(), w) for w in words]
        if len(words) == 1 and (assigned := re.fullmatch(r"(\w+)=(.*)", words[0])):
            variables[assigned[1]] = assigned[2]
        elif words:
            yield words
