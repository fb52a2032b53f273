"""Actions that an agent writes in its text, and whose results come back in a user's message.

SWE-agent and mini-swe-agent run a block of the reply in a shell. Terminus lists keystrokes, and ReAct
prompts ask for `Action:` labels. None can be told from prose by one message alone, so this reads a whole
conversation.
"""

import re
from collections.abc import Sequence
from itertools import zip_longest

from knowdo.core.types import Json
from knowdo.providers.common import join_lines, obj, objects
from knowdo.traces.markup import calls_of, literal, result_of
from knowdo.traces.messages import ParsedMessage
from knowdo.traces.parts import ParsedCall, ParsedResult, parse_call, parse_result
from knowdo.traces.react import FINISHING, react_call
from knowdo.traces.values import as_json_text, as_name

SHELL_TOOL: Json = {
    "name": "bash",
    "description": "Runs a command in a shell.",
    "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
}
"""The tool that stands for a shell in which written commands are run."""

MINI_SWE_AGENT, SWE_AGENT = "mini-swe-agent", "SWE-agent"

_SHELL_PROMPT = "bash-$"
_RETURN_CODE = re.compile(
    r'(?:<exception>.{0,2000}?</exception>\s*)?(?:<returncode>|\{\s*"returncode": )(-?\d{1,5})', re.S
)
_MINI_SUBMISSION = re.compile(r"(?:MINI_SWE_AGENT|COMPLETE_TASK_AND_SUBMIT)_FINAL_OUTPUT")
_MINI_COMMAND = re.compile(
    r"```(bash|mswea_bash_command)[ \t]*\n(.*?)\n```|<(mswea_bash_command|bash_code)>((?:(?!<\3>).)*?)</\3>",
    re.S,
)
_SWE_COMMAND = re.compile(
    r"^```\S*[ \t]*\n(.*?)^```[ \t]*$|<command>((?:(?!<command>).)*?)</command>", re.S | re.M
)
_OBSERVATION = re.compile(
    r"(?:observation(?: \d+)?|api output|function response|tool (?:result|output|response)"
    r"|execution result of \[[^\]\n]{1,100}\]|\[[^\]\n]{1,300}\] result):\s*",
    re.I,
)
_ACTION = re.compile(r"^Action(?: \d+)?:\s*", re.M)
_ACTION_INPUT = re.compile(r"^Action Input(?: \d+)?:", re.M)
_STEP = re.compile(r"\s*(?:thought|think)(?: \d+)?:.*?^ ?act(?:ion)?(?: \d+)?:\s*", re.I | re.M | re.S)
_ANSWERING = re.compile(r'(?:\{\s*"\w+":\s*")?(?:finish|final answer|answer|respond|none)\b', re.I)
_JSON_BLOCK = re.compile(r"```(?:json)?([^`]*)```\s*\Z")
_TAG = re.compile(r"</\w+>|```")


def read_actions(messages: Sequence[ParsedMessage], agent: str = "") -> str:
    """Turn the written actions of a conversation into calls and results, in place.

    `agent` is `MINI_SWE_AGENT` or `SWE_AGENT` if the log says so. Returns which of them wrote its commands.
    """
    for message in messages:
        if message.calls:
            if not message.rewritten:
                return ""
            break
    else:
        agent = agent or _shell_agent(messages)
    wrote = ""
    for at, (reply, after) in enumerate(zip_longest(messages, messages[1:])):
        if reply.role not in ("assistant", "example"):
            continue
        if agent and not reply.calls:
            _read_command(reply, after, agent)
            wrote = agent if reply.calls else wrote
        elif not reply.calls and '"keystrokes"' in reply.text:
            _read_keystrokes(reply, after)
        elif not reply.calls and not reply.unread_call:
            _read_labelled(reply, after)
        if reply.calls and after and after.role == "user" and not after.results:
            _read_observation(after, bool(agent))
        elif agent and after:
            after.results = [
                one._replace(error=one.error or has_failed(one.text or "")) for one in after.results
            ]
        alone = at + 2 >= len(messages) or not messages[at + 2].results
        if len(reply.calls) > 1 and after and len(after.results) == 1 and alone:
            _split_results(after, len(reply.calls))
    return wrote


def _shell_agent(messages: Sequence[ParsedMessage]) -> str:
    """Which agent it is, going by what its harness writes in the first messages."""
    for message in messages[:6]:
        if any((result.text or "").startswith("<returncode>") for result in message.results):
            return MINI_SWE_AGENT
        if message.role in ("user", "system"):
            if message.text[-20:].rstrip().endswith(_SHELL_PROMPT):
                return SWE_AGENT
            if message.text.startswith("<returncode>") or (
                "_FINAL_OUTPUT" in message.text and _MINI_SUBMISSION.search(message.text)
            ):
                return MINI_SWE_AGENT
    return ""


def _read_command(reply: ParsedMessage, after: ParsedMessage | None, agent: str) -> None:
    """Prefer the command that the log names. mini-swe-agent runs a lone block, SWE-agent the last."""
    item = reply.raw[0] if reply.raw else {}
    blocks = list((_SWE_COMMAND if agent == SWE_AGENT else _MINI_COMMAND).finditer(reply.text))
    blocks = [block for block in blocks if "mswea" in block[0][:10]] or blocks
    if isinstance(action := item.get("action"), str):
        commands = [action]
    elif "actions" in (extra := obj(item.get("extra"))):
        commands = [as_name(one.get("command")) for one in objects(extra["actions"])]
    else:
        taken = blocks[-1:] if agent == SWE_AGENT or len(blocks) == 1 else []
        commands = [block[block.lastindex or 0] for block in taken]
    reply.calls = [ParsedCall("", "bash", {"command": one.strip()}) for one in commands if one.strip()]
    if not reply.calls:
        reply.unread_call |= bool(blocks or (after and _RETURN_CODE.match(after.text)))
        return
    if blocks:
        before, rest = reply.text[: blocks[-1].start()], reply.text[blocks[-1].end() :]
        reply.text = f"{before.strip()}\n{rest.strip()}".strip()
    reply.rewritten, reply.unread_call = True, False


def _read_keystrokes(reply: ParsedMessage, after: ParsedMessage | None) -> None:
    """Read a reply of Terminus, which is an object that lists what to type. One screen answers it all."""
    before, brace, rest = reply.text.partition("{")
    fields = obj(literal(brace + rest.rpartition("}")[0] + "}"))
    if not fields:
        reply.unread_call |= '"commands"' in rest
    elif commands := [one for one in objects(fields.get("commands")) if "keystrokes" in one]:
        reply.calls = [ParsedCall("", "bash_command", one) for one in commands]
        said = (as_name(value) for value in fields.values() if isinstance(value, str))
        reply.text, reply.rewritten = join_lines(before.partition("```")[0].strip(), *said), True
        if after and after.role == "user" and not after.results:
            screens = [""] * (len(commands) - 1) + [after.text]
            after.results = [ParsedResult("", "", screen) for screen in screens]
            after.role, after.text, after.rewritten = "tool", "", True


def _read_labelled(reply: ParsedMessage, after: ParsedMessage | None) -> None:
    """Read a reply that was answered like a call, or that ends the log with both of ReAct's labels.

    Any other thought with an action is a call in a notation that is not known.
    """
    is_answered = after and (after.results or (after.role == "user" and _OBSERVATION.match(after.text)))
    if not is_answered and not (after is None and "Action Input" in reply.text):
        if (step := _STEP.match(reply.text)) and not _ANSWERING.match(reply.text, step.end()):
            reply.unread_call = True
        return
    if label := _ACTION.search(reply.text):
        action, *given = _ACTION_INPUT.split(reply.text[label.end() :], maxsplit=1)
        action = action.strip()
        if action.startswith("{") and (found := calls_of(action)):
            reply.calls = [*map(parse_call, found)]
        else:
            call = react_call(action, given[0].strip() if given else None)
            if call.name.casefold() in FINISHING:
                return
            reply.calls = [ParsedCall("", call.name, call.arguments)] * bool(call.name)
        reply.text = reply.text[: label.start()].strip() if reply.calls else reply.text
    elif after and after.results and reply.text.endswith((")", "]", "}")):
        reply.calls = [*map(parse_call, calls_of(reply.text) or ())]
        reply.text = "" if reply.calls else reply.text
    elif after and after.results and (block := _JSON_BLOCK.search(reply.text)):
        reply.calls = [*map(parse_call, calls_of(block[1]) or ())]
        reply.text = reply.text[: block.start()].strip() if reply.calls else reply.text
    reply.rewritten |= bool(reply.calls)
    reply.unread_call = not reply.calls and bool(label or _TAG.search(reply.text))


def _read_observation(message: ParsedMessage, from_shell: bool) -> None:
    """Make a result of a user's message that the harness wrote."""
    label = _OBSERVATION.match(message.text)
    interrupts = from_shell and "interrupt_type" in obj(message.raw[0].get("extra") if message.raw else None)
    if (label or from_shell) and not interrupts:
        text = message.text[label.end() if label else 0 :]
        message.results = [ParsedResult("", "", text, has_failed(text))]
        message.role, message.text, message.rewritten = "tool", "", True


def has_failed(result: str) -> bool:
    """Whether a result of mini-swe-agent begins with a return code other than 0."""
    code = _RETURN_CODE.match(result)
    return code is not None and code[1] != "0"


def _split_results(message: ParsedMessage, count: int) -> None:
    """Part the one message that answers several calls, if it holds a list or a line for each."""
    result = message.results[0]
    if result.id or not result.text:
        return
    entries = literal(result.text)
    if not isinstance(entries, list):
        entries = [literal(line) for line in result.text.strip().split("\n", count)]
    if len(entries) == count and None not in entries:
        found = (result_of(entry, as_json_text(entry)) for entry in entries)
        message.results = [parse_result(one, one["content"]) for one in found]
        message.rewritten = True
