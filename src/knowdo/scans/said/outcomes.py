"""Telling whether a call that was to do something left it undone."""

import re

from knowdo.core.words import READS
from knowdo.scans.failures import failed
from knowdo.scans.records import Call
from knowdo.scans.said.tools import tool
from knowdo.scans.said.values import passed

_EDGE = 400  # characters
_REFUSED = re.compile(
    r"""\{[^{\[]*?["'](?:(?:status|result|state|outcome)["']\s*:\s*"""
    r"""["'](?P<status>fail(?:ed|ure)|declined|rejected|denied|refused|timeout|not_found)["']"""
    r"""|(?:sent|delivered|booked|created|updated|deleted|cancell?ed|saved)["']"""
    r"""\s*:\s*false\s*,\s*["']reason)"""
    r"|(?:cannot|can't|not (?:allowed|permitted|authori[sz]ed|found)|insufficient|forbidden|unauthori[sz]ed"
    r"|timed out|connection (?:refused|reset)|rate limit (?:exceeded|reached)|no such)\b"
    r"|(?:\w+ ){0,2}(?:was )?(?P<word>failed|declined|rejected|denied|timed out|not found)(?:[.:]|$)(?! 0)"
    r"|(?:[^\n]*\n){0,4}?(?:(?-i:error|fatal): |(?-i: ?! \[(?:remote )?rejected\]|CONFLICT \())",
    re.I,
)
_TESTS_FAIL = re.compile(r"(?<![\w.])[1-9]\d* (?:tests? )?(?:failed|failing)\b|^FAILED ", re.M)


def fell_short(call: Call) -> bool:
    """It failed, was refused, or ran tests that failed. What a read returns is data, whatever it says."""
    if failed(call):
        return True
    made, result = tool(call.name), call.result or ""
    if made.kind in READS:
        return False
    if _TESTS_FAIL.search(result[-_EDGE:]) and "test" in f"{call.name} {passed(call)}".lower():
        return made.kind == "run" or made.general
    if not made.kind or made.general or made.verb == "run":
        return False
    refused = _REFUSED.match(result[:_EDGE].strip())
    # A status that the call itself set, or a text that it passed, is no refusal.
    return bool(
        refused
        and (refused["status"] or refused["word"] or refused[0]).lower()[:6]
        not in f"{call.name} {passed(call)}".lower()
    )
