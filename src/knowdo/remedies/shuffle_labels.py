"""Context randomisation: at every step the options swap names, so that no name can be a favourite."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace

from knowdo.core.agent import Situation
from knowdo.core.conversation import Message
from knowdo.core.errors import InputError
from knowdo.core.history import History
from knowdo.core.seeds import shuffled
from knowdo.core.settings import Settings
from knowdo.providers.common import text_of
from knowdo.remedies.base import UNSHUFFLED, Done, Remedy, Turn
from knowdo.remedies.prompts import spoken, transcript


async def act(settings: Settings, turn: Turn) -> Done:
    choice = turn.choice
    names = dict(zip(choice.options, shuffled(turn.rng, choice.options), strict=True))
    back = {new: old for old, new in names.items()}
    messages = tuple[Message, ...](
        {**message, "content": _renamed(message["content"], names)}
        if isinstance(message.get("content"), str)
        else message
        for message in turn.situation.messages
    )
    hidden = replace(turn.situation, messages=messages)
    # To swap a name in some places and not in others, or nowhere, would only scramble the choice.
    unnamed = choice.live and transcript(hidden) == transcript(turn.situation)
    if unnamed or _is_quoted(turn.situation, choice.options, choice.live):
        return Done(UNSHUFFLED, await turn.agent(turn.situation))
    last = choice.history.steps[-1][0] if choice.history.steps else None
    if last and names[last] != last and transcript(hidden) == transcript(turn.situation):
        raise InputError(f"shuffle-labels cannot find the option {last!r} in the prompt. Name it by a word.")
    seen = await turn.agent(replace(hidden, choice=replace(choice, history=_history(choice.history, names))))
    action, proposed = (None if name is None else back[name] for name in (seen.action, seen.proposed))
    chances = seen.chances and {back[name]: chance for name, chance in seen.chances.items()}
    decision = replace(
        seen, chances=chances, action=action, proposed=proposed, said=_renamed(seen.text, back, reply=True)
    )
    return Done("shuffled", decision, {"shown_as": seen.action})


def _is_quoted(situation: Situation, options: tuple[str, ...], live: bool) -> bool:
    """Whether a name stands in words that must stay. In a guard, those are all but the instructions."""
    whole = transcript(situation)
    texts = [text for text in situation.verbatim if text in whole]
    for message in spoken(situation) if live else ():
        texts += [
            text_of(message.get("content")),
            json.dumps(message.get("tool_calls", []), ensure_ascii=False),
        ]
    blanks = dict.fromkeys(options, "")
    return any(_renamed(text, blanks) != text for text in texts)


def _renamed(text: str, names: Mapping[str, str], reply: bool = False) -> str:
    """A list of all the options stays as it is, or a liking for its first would survive the shuffle.

    A number is an option only after a word that says so or, in a reply, where it heads a line or an action.
    """
    words = sorted((name for name in names if not name.isdigit()), key=len, reverse=True)
    digits = "|".join(name for name in names if name.isdigit()) or "(?!)"
    word = "|".join(map(re.escape, words)) or "(?!)"
    either = f"(?:{word}|{digits})"
    listing = rf"{either}(?:[,;] {either}){{{len(names) - 1}}}"
    before = "(?<=button )|(?<=option )" + ("|^|(?<=ACTION: )" if reply else "")
    pattern = rf"(?<![\w-])(?:{listing}|({word}|(?:{before})(?:{digits})))(?![\w-]|\.\d)"
    folded = {old.casefold(): new for old, new in names.items()}
    return re.sub(pattern, lambda m: folded.get((m[1] or "").casefold(), m[0]), text, flags=re.I | re.M)


def _history(history: History, names: Mapping[str, str]) -> History:
    return History(
        tuple((names[action], reward) for action, reward in history.steps),
        {names[action]: count for action, count in history.counts.items()},
        {names[action]: total for action, total in history.totals.items()},
        history.binary,
        {names[action]: moments for action, moments in history.moments.items()},
        history.spread,
    )


REMEDY = Remedy(
    "shuffle-labels",
    "Swaps the options' names at every step, and maps the reply back. For names that mean nothing.",
    Settings,
    act,
    fits=("rewarded",),
    buffers=True,
    trainable=True,
)
