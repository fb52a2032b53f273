"""Context randomisation: swap the options' names at every step, so that the agent cannot favour a name."""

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
from knowdo.remedies.prompts import dialogue, transcript


async def act(settings: Settings, turn: Turn) -> Done:
    """Ask the agent with the names swapped, and map its reply back to the real names."""
    choice = turn.choice
    names = dict(zip(choice.options, shuffled(turn.rng, choice.options), strict=True))
    original_names = {new: old for old, new in names.items()}
    messages = tuple[Message, ...](
        {**message, "content": _swap_names(message["content"], names)}
        if isinstance(message.get("content"), str)
        else message
        for message in turn.situation.messages
    )
    relabelled = replace(turn.situation, messages=messages)
    # Swapping names in only part of the prompt, or in none of it, would just scramble the choice.
    unnamed = choice.in_guard and transcript(relabelled) == transcript(turn.situation)
    if unnamed or _is_quoted(turn.situation, choice.options, choice.in_guard):
        return Done(UNSHUFFLED, await turn.agent(turn.situation))
    last = choice.history.steps[-1][0] if choice.history.steps else None
    if last and names[last] != last and transcript(relabelled) == transcript(turn.situation):
        raise InputError(f"shuffle-labels cannot find the option {last!r} in the prompt. Name it by a word.")
    answered = await turn.agent(
        replace(relabelled, choice=replace(choice, history=_relabel_history(choice.history, names)))
    )
    action, proposed = (
        None if name is None else original_names[name] for name in (answered.action, answered.proposed)
    )
    chances = answered.chances and {original_names[name]: chance for name, chance in answered.chances.items()}
    decision = replace(
        answered,
        chances=chances,
        action=action,
        proposed=proposed,
        said=_swap_names(answered.text, original_names, reply=True),
    )
    return Done("shuffled", decision, {"shown_as": answered.action})


def _is_quoted(situation: Situation, options: tuple[str, ...], live: bool) -> bool:
    """Whether an option is named in text that must not change. In a guard, only instructions may change."""
    whole = transcript(situation)
    texts = [text for text in situation.verbatim if text in whole]
    for message in dialogue(situation) if live else ():
        texts += [
            text_of(message.get("content")),
            json.dumps(message.get("tool_calls", []), ensure_ascii=False),
        ]
    blanks = dict.fromkeys(options, "")
    return any(_swap_names(text, blanks) != text for text in texts)


def _swap_names(text: str, names: Mapping[str, str], reply: bool = False) -> str:
    """Replace each option's name in a text.

    A list of all the options stays as it is, or a preference for the first in the list would survive the
    shuffle. A number counts as an option only after "button" or "option" or, in a reply, at the start of a
    line or after "ACTION:".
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


def _relabel_history(history: History, names: Mapping[str, str]) -> History:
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
    trainable=True,
)
