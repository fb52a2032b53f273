"""What a conversation had established before a turn."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from knowdo.core.words import READS, stems, words
from knowdo.scans.failures import failed
from knowdo.scans.records import Call, Turn
from knowdo.scans.said.tools import tool
from knowdo.scans.said.values import passed

_REACH = 60  # turns
_LONGEST = 20_000  # characters of a result
_ID = re.compile(r"\b(?:(?=[\w-]{0,40}\d)[\w-]{3,40}|[A-Z]{5,10})\b")
_ANY_RECORD = stems("details info information data id")


@dataclass(frozen=True, slots=True)
class Past:
    turns: Sequence[Turn]
    at: int

    def _calls(self) -> list[Call]:
        return [call for turn in self.turns[max(0, self.at - _REACH) : self.at] for call in turn.calls[:10]]

    def holds(self, value: str) -> bool:
        """Whether the user or a tool has given the value."""
        heard = [turn.heard for turn in self.turns[max(0, self.at - _REACH) : self.at + 1]]
        texts = [*heard, *(call.result or "" for call in self._calls())]
        return any(value.lower() in text[:_LONGEST].lower() for text in texts)

    def follows_up(self, said: str, call: Call, *, by_id: bool = False) -> bool:
        """Whether the call is a read that takes its facts from the fetched record of a thing spoken of."""
        facts = [word for word in words(passed(call)) if len(word) > 2][:40]
        if tool(call.name).kind not in READS or not facts:
            return False
        ids, things = set(_ID.findall(said)), stems(said) - _ANY_RECORD
        for earlier in self._calls():
            identified = ids.intersection(_ID.findall(passed(earlier)))
            if (identified or (not by_id and tool(earlier.name).things & things)) and not failed(earlier):
                record = f"{passed(earlier)} {(earlier.result or '')[:_LONGEST]}".lower()
                if earlier.result and 2 * sum(fact in record for fact in facts) >= len(facts):
                    return True
        return False
