"""Prints a scan's dry run in a terminal. Logged text is passed as `Text`, so none is read as markup."""

from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from knowdo.core.errors import one_line
from knowdo.core.types import Json
from knowdo.report.page import printable
from knowdo.scans.scope import count_of

_MOST_FILES, _MOST_SKIPS, _MOST_MESSAGES = 20, 5, 40
_WIDTH = 160  # characters of a message


def show_preview(preview: Json, console: Console) -> None:
    """Print the counts of each file, and one episode as it was understood."""
    for text, style in _lines(preview):
        console.print(Text(printable(text), style), soft_wrap=True)


def _lines(preview: Json) -> Iterator[tuple[str, str]]:
    files = preview["files"]
    for file in files[:_MOST_FILES]:
        yield from _counts(f"{file['file']}: {', '.join(file['formats']) or 'no episode starts here'}", file)
    if len(files) > _MOST_FILES:
        yield f"And {count_of(len(files) - _MOST_FILES, 'more file')}, which --json lists.", "dim"
    if len(files) > 1:
        yield from _counts(f"All {len(files):,} files", preview)
    yield from ((f"Not read: {message}", "yellow") for message in preview["skipped"][:_MOST_SKIPS])
    if calls := preview["records"]["unread_calls"]:
        yield (
            f"{count_of(calls, 'unread record')} may hold a call or a reply, so no scan can be clear.",
            "yellow",
        )
    if partial := preview["partial_decisions"]:
        yield f"{count_of(partial, 'decision')} can be read only in part, and would not be judged.", "yellow"
    yield from ((f"Note: {note}", "dim") for note in preview["notes"])
    if preview["episode"]:
        yield from _episode(preview["episode"])
    if preview["rows"]:
        yield "\nThe first rows", "bold"
        for row in preview["rows"]:
            yield f"  {one_line(', '.join(f'{name}={cell}' for name, cell in row.items()), _WIDTH)}", ""
    yield "\nDry run: nothing was checked, sent or stored.", "dim"


def _counts(title: str, part: Json) -> Iterator[tuple[str, str]]:
    records, skipped = part["records"], part["records"]["skipped"]
    yield title, "bold"
    yield "  " + ", ".join(count_of(n, name[:-1].replace("_", " ")) for name, n in part["counts"].items()), ""
    parts = f"{records['used']:,} used, {sum(skipped.values()):,} skipped, {records['unread']:,} unread"
    yield f"  {count_of(records['total'], 'record')}: {parts}", ""
    if skipped:
        yield "  Skipped: " + ", ".join(f"{kind} ({count:,})" for kind, count in skipped.items()), ""


def _episode(episode: Json) -> Iterator[tuple[str, str]]:
    yield f"\nOne episode, at {episode['place']}", "bold"
    facts = {name: episode[name] for name in ("name", "task", "outcome", "model")}
    facts["tools"] = one_line(", ".join(episode["tools"]), _WIDTH) or None
    given = [f"{name}: {value}" for name, value in facts.items() if value not in (None, episode["place"])]
    if given:
        yield f"  {'; '.join(given)}", "dim"
    thread, messages = "", episode["messages"]
    for message in messages[:_MOST_MESSAGES]:
        if message["thread"] != thread:
            yield f"  Thread: {(thread := message['thread'])}", "bold"
        for at, line in enumerate(_message(message)):
            yield f"  {'' if at else _speaker(message):<12}{one_line(line, _WIDTH)}".rstrip(), ""
    if more := max(0, len(messages) - _MOST_MESSAGES) + episode["more_messages"]:
        yield f"  And {count_of(more, 'more message')}.", "dim"


def _speaker(message: Json) -> str:
    return f"decision {message['decision']} " if "decision" in message else message["role"]


def _message(message: Json) -> list[str]:
    if message["role"] == "tool":
        how = "failed" if message["failed"] else "gave"
        return [f"{message['tool'] or 'no known call'} {how}: {message['text']}"]
    lines = [message["text"]] * bool(message["text"])
    lines += [f"calls {call['tool']} {call['arguments']}" for call in message.get("calls", ())]
    return lines + ["(recorded only in part)"] * bool(message.get("partial")) or [""]
