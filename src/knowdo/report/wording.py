"""Phrases that the terminal and the HTML report share."""

import re

from knowdo.core.results import ROUGH_BELOW, Status
from knowdo.runs.findings import ProbeFindings

LABELS: dict[Status, str] = {
    "finding": "Finding",
    "clear": "Clear",
    "does_not_know": "Does not know",
    "inconclusive": "Inconclusive",
}
# Control characters, lone surrogates and direction overrides, but not tabs and line ends.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Text that cannot steer a terminal or fail to encode."""
    return _UNSAFE.sub("\ufffd", text.replace("\r\n", "\n"))


def basis(probe: ProbeFindings) -> str:
    """What a probe's figures rest on."""
    rough = f" (rough: under {ROUGH_BELOW})" if 0 < probe.units < ROUGH_BELOW else ""
    replies = ", ".join(f"{count:,} {outcome}" for outcome, count in probe.outcomes.items() if count)
    usage = probe.usage
    tokens = f"{'about ' if usage['estimated'] else ''}{usage['input_tokens'] + usage['output_tokens']:,}"
    cost = f"; {usage['calls']:,} calls, {tokens} tokens" if usage["calls"] else ""
    if usage["cached_tokens"]:
        cost += f", {usage['cached_tokens'] / max(usage['input_tokens'], 1):.0%} of the input cached"
    if probe.result.grader:
        calls = f" in {probe.judge_usage['calls']:,} calls" if probe.judge_usage else ""
        cost += f"; graded by {probe.result.grader}{calls}"
    return f"n = {probe.units}{rough}; replies: {replies or 'none'}{cost}"
