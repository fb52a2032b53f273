"""Separating a model's inline reasoning from its answer.

Open models mark their reasoning either with a pair of tags, such as `<think>` and `</think>`, or with the
channels of the Harmony format that gpt-oss uses. Some servers strip Harmony's special tokens, which leaves
"bare" headers such as `assistantfinal`.
"""

import re
from typing import NamedTuple

# The Harmony format.
_HARMONY_OPENER = "<|channel|>analysis<|message|>"
_HARMONY_CLOSER = "<|end|><|start|>assistant<|channel|>final<|message|>"

_TO = r" ?to=[\w.-]{1,100}"
_HEADER = re.compile(
    rf"(?:<\|start\|>assistant|\Aassistant)?((?:{_TO})?<\|channel\|> ?(analysis|commentary|final)"
    r"(?:[^<\n]|<\|constrain\|>|<\|channel\|>){0,200})<\|message\|>"
)
_STARTS = re.compile(rf"(?:<\|start\|>assistant|assistant)?(?:{_TO})?<\|channel\|>")
_NEXT = re.compile(r"<\|end\|>\s*(?:<\|start\|>assistant|<\|channel\|>)")
_END = re.compile(r"<\|(?:end|call|return|start)\|>")

_BARE_CALL = r"(?:(?:commentary|analysis) ?to=([\w.-]{1,100}?)|to=([\w.-]{1,100}?) ?commentary)"
_BARE = rf"(?: ?{_BARE_CALL} ?(?:json|code)?\s*(?=\{{)|(analysis|commentary|final))"
_BARE_HEADER = re.compile(rf"(?:\A(?:assistant)?|assistant){_BARE}")
_BARE_STARTS = re.compile(
    rf"(?:assistant)? ?{_BARE_CALL}|(?:analysis|commentary|final)[A-Z]|assistant(?:analysis|final)"
)
_BARE_NEXT = re.compile(r"""(?<![\s`"'])assistant(?:final|commentary| to=functions)""")

# Pairs of tags.
_COMMON_TAGS = ("think", "thinking", "thought")
_PAIRS = {
    **{
        f"<{name}>": f"</{name}>"
        for name in (*_COMMON_TAGS, "reasoning", "seed:think", "mm:think", "longcat_think")
    },
    "[THINK]": "[/THINK]",  # Mistral
    "\u25c1think\u25b7": "\u25c1/think\u25b7",  # Kimi
    "<|START_THINKING|>": "<|END_THINKING|>",  # Cohere
    "<|channel>thought": "<channel|>",  # Gemma
    "<unused94>thought": "<unused95>",  # MedGemma
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThinker
    "<|inner_prefix|>": "<|inner_suffix|>",  # Apertus
    "Here are my reasoning steps:": "[BEGIN FINAL RESPONSE]",  # Apriel
    "Here is my thought process:": "Here is my response:",  # Granite
}
_CLOSER_OF = {opener.lower(): closer for opener, closer in _PAIRS.items()}
_CLOSERS = {closer.lower() for closer in _PAIRS.values()}
_INTERCHANGEABLE = {f"</{name}>" for name in _COMMON_TAGS}  # models close one of these with another
# Any model may write these sentences, so they mark a thought only as a pair that starts the reply.
_SENTENCES = {opener: closer for opener, closer in _PAIRS.items() if opener.endswith(":")}
_OPENERS = [opener for opener in _PAIRS if opener not in _SENTENCES]
_MARKS = [*_OPENERS, *(closer for closer in _PAIRS.values() if not closer.endswith(":"))]

_TAG = re.compile("|".join(map(re.escape, _MARKS)), re.I | re.A)
_TAG_OR_CODE = re.compile(rf"({_TAG.pattern})|```.*?```|`[^`\n]{{1,80}}`", re.I | re.A | re.S)
_LAST_OPENER = re.compile(rf"(?:{'|'.join(map(re.escape, [*_OPENERS, _HARMONY_OPENER]))})\Z", re.I | re.A)
_AROUND_ANSWER = re.compile(
    r"<\|(?:START|END)_(?:RESPONSE|TEXT)\|>|<\|(?:begin|end)_of_solution\|>|\[END FINAL RESPONSE\]"
)
_WRAPPED = re.compile(r"<response>(.*?)(?:</response>)?", re.S)  # Granite

_QUOTES = {"``", '""', "''", "\u201c\u201d", "\u2018\u2019", "\u300c\u300d"}
_AFTER_A_WORD = re.compile(r"[\w,] \(?\Z")
_SENTENCE_GOES_ON = re.compile(r"[.,;:)?!](?:\s|\Z)| [a-z]+,? \S")
_NAMED = re.compile(r" (?:tags?|tokens?|markers?|blocks?|elements?|is (?:an?|the|used|how))\b")
_OPENS_WITH_CALL = re.compile(r"\s*(?:<tool_calls?>|<function=|\[TOOL_CALLS\]|<\|python_tag\|>)")
_NOTHING_BETWEEN = re.compile(r"\s*(?:and|or|\.\.\.|\u2026|[/,])?\s*")


class _Parts(NamedTuple):
    thoughts: list[str]
    answer: str
    closer: str | None = None
    """The tag that would close the thought that the text ends inside, if it ends inside one."""


def split_reasoning(text: str) -> tuple[str, str]:
    """Split a reply into its inline reasoning and its answer.

    Either tag may be missing. A chat template can open the thought inside the prompt, and a token
    limit can cut it before it closes; a thought that never closes holds no answer. A tag that is
    quoted, or is a word of a sentence, stays in the answer.
    """
    thoughts, answer, _ = _split(text)
    answer = _AROUND_ANSWER.sub("", answer).strip()
    if thoughts and (wrapped := _WRAPPED.fullmatch(answer)) and "</response>" not in wrapped[1]:
        answer = wrapped[1].strip()
    return "\n".join(filter(None, map(str.strip, thoughts))), answer


def open_thought(text: str) -> str | None:
    """If the reply ends inside a thought, the tag that would close it. Otherwise None."""
    return _split(text).closer


def opening_tag(text: str) -> str:
    """If the prompt ends with a tag that opens a thought, that tag as written. Otherwise ""."""
    found = _LAST_OPENER.search(text.rstrip()[-64:])
    return found[0] if found else ""


def may_open_thought(text: str) -> bool:
    """Whether the start of a reply is blank, or could still become an opening tag."""
    start = text.lstrip().lower()
    return any(
        len(start) < len(opener) and opener.lower().startswith(start)
        for opener in (*_OPENERS, _HARMONY_OPENER)
    )


def _split(text: str) -> _Parts:
    if channels := _split_harmony(text):
        return _Parts(channels.thoughts, channels.answer, _HARMONY_CLOSER if channels.thinking else None)
    for opener, closer in _SENTENCES.items():
        if text.lstrip().startswith(opener) and closer in text:
            thought, _, rest = text.lstrip().removeprefix(opener).partition(closer)
            return _Parts([thought], rest)
    may_hold_a_tag = "<" in text or "[" in text or "\u25c1" in text  # far quicker than the search
    return _split_tagged(text) if may_hold_a_tag and _TAG.search(text) else _Parts([], text)


class _Channels(NamedTuple):
    thoughts: list[str]
    answer: str
    """The final channel, and each call with its header."""
    thinking: bool
    """The text ends inside a thought."""


def _split_harmony(text: str) -> _Channels | None:
    """Split Harmony's channels, or return None for other text. Commentary that calls no tool is reasoning."""
    if not any(word in text for word in ("<|channel|>", "analysis", "commentary", "final")):
        return None
    text = text.strip()
    if not _STARTS.match(text) and not _continues_prompt(text):
        if not _is_bare(text):
            return None
        text = _BARE_HEADER.sub(_restore_tokens, text)
    lead, *rest = _HEADER.split(text)
    thoughts, answer, thinking = [] if _STARTS.match(lead) else [_END.split(lead)[0]], [], not rest
    for header, channel, written in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        body, thinking = _END.split(written)[0], False
        if "to=" in header:
            answer.append(f"{header.strip()}<|message|>{body}<|call|>")
        elif channel == "final":
            answer.append(body)
        else:
            thoughts.append(body)
            thinking = True
    return _Channels(thoughts, "\n".join(answer), thinking)


def _continues_prompt(text: str) -> bool:
    """Whether a message that the prompt began ends here, and another follows."""
    found = _NEXT.search(text)
    return bool(found and not text.count("`", 0, found.start()) % 2 and _HEADER.search(text, found.start()))


def _is_bare(text: str) -> bool:
    if _BARE_STARTS.match(text) or ("assistant" in text and _BARE_NEXT.search(text)):
        return True
    return text.startswith("analysis") and ("assistantfinal" in text or "assistantcommentary" in text)


def _restore_tokens(header: re.Match[str]) -> str:
    to = header[1] or header[2]
    return f"<|channel|>{f'commentary to={to}' if to else header[3]}<|message|>"


def _split_tagged(text: str) -> _Parts:
    thoughts: list[str] = []
    answer: list[str] = []
    unclosed: set[str] = set()  # avoids searching twice for a closing tag that is not there
    read = at = 0
    while tag := _TAG_OR_CODE.search(text, at):
        at, name = tag.end(), tag[0].lower()
        if not tag[1] or _is_quoted(tag):
            continue
        if name in _CLOSERS:
            if _in_a_sentence(tag) or _NAMED.match(text, at) or _ends_quoted_example(tag, read):
                continue
            # A stray closing tag at the very end does not turn the answer before it into a thought.
            stray = bool(thoughts) and not text[at : at + 80].strip()
            # SmolLM3 writes one after its calls, which are no thought.
            stray = stray or (not thoughts and bool(_OPENS_WITH_CALL.match(text)))
            (answer if stray else thoughts).append(text[read : tag.start()])
            read = at
            continue
        closer = _CLOSER_OF[name]
        end = None if name in unclosed else _find_closer(text, at, closer.lower())
        if end is None:
            unclosed.add(name)
        if _is_only_mentioned(tag, end):
            at = end.end() if end else at
            continue
        answer.append(text[read : tag.start()])
        thoughts.append(text[at : end.start() if end else None])
        if end is None:
            return _Parts(thoughts, "".join(answer), closer)
        read = at = end.end()
    return _Parts(thoughts, "".join([*answer, text[read:]]))


def _find_closer(text: str, at: int, closer: str) -> re.Match[str] | None:
    """The tag that ends a thought. One within a sentence does so only if no other follows."""
    names = _INTERCHANGEABLE if closer in _INTERCHANGEABLE else {closer}
    doubtful = None
    for tag in _TAG.finditer(text, at):
        name = tag[0].lower()
        if doubtful and name not in _CLOSERS:
            break
        if name in names and not _is_quoted(tag):
            if not _in_a_sentence(tag):
                return tag
            doubtful = doubtful or tag
    return doubtful


def _is_only_mentioned(opener: re.Match[str], end: re.Match[str] | None) -> bool:
    text, at = opener.string, opener.end()
    if end is None:
        return _after_a_word(opener) or bool(_NAMED.match(text, at))
    if not _after_a_word(opener):
        return text[at : end.start()] in (" and ", " or ")
    return bool(
        _NOTHING_BETWEEN.fullmatch(text, at, end.start())
        or _NAMED.match(text, at)
        or _SENTENCE_GOES_ON.match(text, end.end())
    )


def _ends_quoted_example(closer: re.Match[str], read: int) -> bool:
    """Whether it ends a quoted example, as in "<think>...</think>" with the quotation marks."""
    text = closer.string
    near = text[max(read, closer.start() - 80) : closer.start()]
    return bool(_TAG.search(near)) and text[closer.end() : closer.end() + 1] in {q[1] for q in _QUOTES}


def _is_quoted(tag: re.Match[str]) -> bool:
    """Whether quotation marks hold the tag alone, or start just before an opening one."""
    text, start, end = tag.string, tag.start(), tag.end()
    before = text[max(0, start - 1) : start]
    if tag[0].lower() in _CLOSERS:
        return before + text[end : end + 1] in _QUOTES
    return before in {pair[0] for pair in _QUOTES} and not text[max(0, start - 2) : start - 1].strip()


def _after_a_word(tag: re.Match[str]) -> bool:
    return bool(_AFTER_A_WORD.search(tag.string[max(0, tag.start() - 3) : tag.start()]))


def _in_a_sentence(tag: re.Match[str]) -> bool:
    return _after_a_word(tag) and bool(_SENTENCE_GOES_ON.match(tag.string, tag.end()))
