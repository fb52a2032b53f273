"""Reading JSON values from a text that is never in memory whole."""

import json
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from knowdo.scans.logs.limits import MAX_RECORD
from knowdo.scans.logs.values import value_at

CHUNK = 1 << 18
TOO_LONG = f"it is longer than the limit of {MAX_RECORD:,} characters"
CUT = "the file ends in the middle of it"

_GAP = re.compile(r"[\s,:\ufeff\x1e\x1a`]*")


class Broken(Exception):
    pass


class Window:
    """The part of a text that is being read."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self._returned: deque[str] = deque()
        self._text, self._at = "", 0
        self.line = 1
        self.passed = 0
        self.indent: str | None = ""
        """What stands before the next value on its line, if that is only space."""

    def _grow(self, size: int) -> bool:
        parts = [self._text[self._at :]]
        while size > 0 and (chunk := self._returned.popleft() if self._returned else next(self._chunks, "")):
            parts.append(chunk)
            size -= len(chunk)
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _shrink(self) -> None:
        """Errors cost time in proportion to the window."""
        if len(text := self._text) > 4 * CHUNK:
            starts = reversed(range(self._at, len(text), CHUNK))
            self._returned.extendleft(text[start : start + CHUNK] for start in starts)
            self._text, self._at = "", 0

    def advance(self, count: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + count)
        self._at += count
        self.passed += count
        self.indent = None

    def peek(self) -> str:
        """The next character that is not space or a separator; none at the end."""
        while True:
            if gap := (_GAP.match(self._text, self._at) or [""])[0]:
                _, newline, last = gap.rpartition("\n")
                indent = last if newline else None if self.indent is None else self.indent + last
                self.advance(len(gap))
                self.indent = None if indent is None or indent.strip() or len(indent) > 200 else indent
            if self._at < len(self._text) or not self._grow(1):
                return self._text[self._at : self._at + 1]

    def pass_mark(self) -> None:
        self.advance(len(self.peek()))

    def value(self, limit: int) -> Any:
        while True:
            try:
                value, end = value_at(self._text, self._at)
                size = end - self._at
                # A number may go on beyond the window.
                if end < len(self._text) - 2 or isinstance(value, dict | list | str) or not self._grow(1):
                    self.advance(size)
                    return value
                continue
            except json.JSONDecodeError as error:
                short = error.pos > len(self._text) - 10 or error.msg.startswith("Unterminated")
                line = self.line + self._text.count("\n", self._at, error.pos)
                fault = Broken(f"not valid JSON ({error.msg.removesuffix(' at')}, in line {line})")
            except ValueError as error:
                short, fault = False, Broken(str(error).split(":")[0])
            if short and (size := len(self._text) - self._at) > limit:
                fault = Broken(TOO_LONG)
            elif short and self._grow(max(1, min(size, limit - size))):
                continue
            elif short:
                fault = Broken(CUT)
            self._shrink()
            raise fault

    def resume(self, indent: str | None) -> bool:
        """Go to the next line on which a value like the broken one could begin, or else to the end."""
        after = re.compile(rf"\n(?={indent}\{{|(?!{indent})[ \t]*[\]}}])" if indent is not None else "(?!)")
        while not (match := after.search(self._text, self._at)):
            self.advance(max(0, len(self._text) - self._at - 256))
            if not self._grow(1):
                self.advance(len(self._text))
                return False
        self.advance(match.start() - self._at)
        return True
