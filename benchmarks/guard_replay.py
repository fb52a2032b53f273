"""Replays logged conversations through the guard, and compares what it stops with what a scan flags.

Each reply of the log is sent again by a loopback upstream, which repeats it on a retry. The clients are the
official SDKs, in three protocols, streamed and not. A call that the rules flag must be missing from what the
SDK reads, every other call must be there unchanged, and the guard must log the scan's verdicts.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

import knowdo
from knowdo.core.conversation import Conversation, message_text
from knowdo.rules.enforcement import enforced
from knowdo.rules.file import read_rules
from knowdo.rules.rule import RuleCheck
from knowdo.traces.reader import Listener, read_logs
from knowdo.traces.rule_checks import check_rules, checked_conversation

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from sdk_chat import read, request_for, sdk_for, send

from guarding import PROTOCOLS, query, says
from loopback import Server

AIRLINE = Path(__file__).parents[1] / "examples" / "airline"
COLUMNS = ("replies", "calls", "flagged", "stopped", "leaked", "changed", "other verdicts")


class Reply(NamedTuple):
    before: Conversation
    text: str
    calls: list[tuple[str, dict]]
    checks: list[RuleCheck]


def logged_replies(log: Path, rules_file: Path, episodes: int | None, with_text: bool) -> Iterator[Reply]:
    rules = read_rules(rules_file).rules
    listener = Listener(sys.exit, lambda note: None, lambda done, size: None)
    for episode in islice(read_logs([str(log)], {}, frozenset(), listener), episodes):
        checks = [check for _, check in check_rules(rules, episode)]
        for before, message in checked_conversation(episode, "")[0].decision_points():
            made = [call["function"] for call in message.get("tool_calls") or ()]
            if made or with_text:
                calls = [(call["name"], json.loads(call["arguments"])) for call in made]
                own = [check for check in checks if check.position == len(before.messages)]
                yield Reply(before, message_text(message), calls, own)


def replay(
    guard: knowdo.Guard, server: Server, protocol: str, streamed: bool, replies: list[Reply]
) -> Counter:
    sdk, found = sdk_for(protocol, http_client=guard.http_client()), Counter()
    for reply in replies:
        server.answer = lambda body, reply=reply: says(protocol, body, reply.text or None, reply.calls)
        request = request_for(protocol, reply.before.messages, reply.before.tools)
        # The SDKs take far longer to check the types of a long history than the guard takes to read it.
        history = "input" if protocol == "responses" else "messages"
        request |= {history: [], "extra_body": {history: request[history]}}
        text, made = read(protocol, send(protocol, sdk, streamed, request))
        got, flagged = [call[1:] for call in made], {check.call for check in enforced(reply.checks)}
        (row,) = query("SELECT rule_checks FROM decisions ORDER BY n DESC LIMIT 1", folder=guard.path)
        verdicts = [(check["rule"], check["verdict"]) for check in json.loads(row["rule_checks"] or "[]")]
        forbidden = [call for at, call in enumerate(reply.calls) if flagged & {at, None}]
        allowed = [call for at, call in enumerate(reply.calls) if not flagged & {at, None}]
        found.update(replies=1, calls=len(reply.calls), flagged=len(forbidden))
        found.update("leaked" if call in got else "stopped" for call in forbidden)
        found["changed"] += [call for call in got if call not in forbidden] != allowed
        found["changed"] += not flagged and text != reply.text
        found["other verdicts"] += verdicts != [(check.rule.id, check.verdict) for check in reply.checks]
        for kept in (server.bodies, server.raw, server.headers):
            kept.clear()
    return found


def main(arguments: list[str] | None = None) -> dict[str, Counter]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, nargs="?", default=AIRLINE / "log.jsonl")
    parser.add_argument("--rules", type=Path, default=AIRLINE / "rules.toml")
    parser.add_argument("--episodes", type=int, help="replay only the first so many")
    parser.add_argument("--text", action="store_true", help="also replay the replies that make no call")
    args = parser.parse_args(arguments)
    replies, results = list(logged_replies(args.log, args.rules, args.episodes, args.text)), {}
    print(f"| | {' | '.join(COLUMNS)} |\n|{'---|' * (len(COLUMNS) + 1)}")
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(None) as server,
        knowdo.Guard(upstream=server.url, rules=args.rules, out=folder) as guard,
    ):
        for protocol, streamed in product(PROTOCOLS, (False, True)):
            name = protocol + ", streamed" * streamed
            results[name] = found = replay(guard, server, protocol, streamed, replies)
            print(f"| {name} | {' | '.join(f'{found[column]:,}' for column in COLUMNS)} |", flush=True)
    return results


if __name__ == "__main__":
    sys.exit(any(found[column] for found in main().values() for column in COLUMNS[-3:]))
