"""Finds an identifier in a call's arguments that appears nowhere earlier in the conversation."""

import re
import unicodedata
from collections.abc import Iterator
from urllib.parse import unquote

from knowdo.core.words import coded_words, root, stems, words
from knowdo.scans.grounding.history import History, MadeCall
from knowdo.scans.grounding.result import Check, Status
from knowdo.scans.grounding.values import Identifier, identifiers, shape
from knowdo.scans.items import format_call
from knowdo.traces.values import as_json_text

_CALLERS_OWN = stems("idempotency request correlation trace nonce external session thread call")
"""What the caller makes up an id for."""
_PUBLIC = stems(
    "arxiv doi isbn issn pubmed pmid cve cwe rfc pep wikidata imdb model engine voice region zone timezone "
    "locale language currency country airport station taxon gene protein license image"
)
"""What a model may know the id of by heart."""
_AMBIENT = stems(
    "user customer account client member employee patient tenant org organization company team project "
    "workspace store shop channel calendar"
)
"""What a system prompt commonly gives the id of."""
_NAMING_VERBS = frozenset(
    {"create", "new", "add", "insert", "register", "put", "upsert", "save", "write", "store", "set", "open"}
    | {"start", "generate", "schedule", "place", "make", "upload", "import", "log", "record", "submit"}
)
"""The verbs of tools that may let the caller name what they make."""
_CHOSEN = re.compile(r"\b(?:new|unique|generate|choose|random|arbitrary)", re.I)
_NUMBERED = re.compile(r"[^\d]*\d[\d\W_]*")
_LAST_DIGITS = re.compile(
    r"(?:end(?:ing|s) (?:in|with)|last[ _](?:four|4)(?: digits)?|[*x]{3})\W{0,5}\d+", re.I
)
_SPOKEN_MARKS = re.compile(r"\b(?:dash|hyphen|underscore|dot|hash)\b")
_ESCAPE = re.compile(r"\\u([0-9a-cA-C][0-9a-fA-F]{3})")
_RANGE = re.compile(r"(?<!\d)(\d+) ?(?:to|through|until|[-\u2013]|\.\.+) ?[^\s\d]{0,20}(\d+)")
_LANGUAGES = ("en", "es", "fr", "de", "pt", "it", "nl")
_UNGUESSABLE = re.compile(r"(?=(?:[a-z-]*\d){6})[a-z\d-]{20,}", re.I)
_LONGEST_SPOKEN = 5000  # characters


def check_identifiers(history: History) -> Iterator[Check]:
    """One check for each call that has an identifier. An invented one is reported at its first use."""
    nouns = {noun for tool in history.tools.values() for noun in tool.name.things}
    seen: set[str] = set()
    for made in history.calls:
        if made.tool.name.notes or not (found := identifiers(made.call.arguments, nouns)):
            continue
        check = Check("invented_id", made.turn, "pass")
        for one in found:
            if one.text in seen:
                continue
            seen.add(one.text)
            if check.status == "fault" or history.mentions(one.text, made.turn):
                continue
            if (status := _judge(history, made, one)) == "fault":
                detail = (
                    f'The agent passed "{one.text}" as {one.key} to {made.call.name}, but that appears '
                    "nowhere earlier in the conversation."
                )
                check = Check(
                    "invented_id", made.turn, status, detail, format_call(made.call), call=made.call
                )
            elif status != "pass":
                check = Check("invented_id", made.turn, status)
        yield check


def _judge(history: History, made: MadeCall, one: Identifier) -> Status:
    """The status of an identifier that is not in the conversation's text letter for letter."""
    if one.noun in _CALLERS_OWN and not (made.failed or one.noun in made.tool.name.things):
        return "pass"
    if not history.can_reread(made.turn):
        return "unclear"
    unlisted, has_media = history.unlisted_text(made.turn)
    text = _unescaped(f"{history.text_before(made.turn)}\n{unlisted}")
    if one.text in text or _is_rewritten(one.text, text, history.user_text(made.turn), made.failed):
        return "pass"
    if has_media or not (history.is_whole(made.turn) and history.has_results(made.turn)):
        return "history"
    if (
        one.noun in _PUBLIC
        or _may_be_new(history, made, one)
        or _is_in_range(one.text, history.user_text(made.turn))
    ):
        return "unclear"
    is_coded = bool(coded_words(one.text))
    if made.failed:
        # A word such as "primary" may be a constant of the API, in a call that failed for another reason.
        return (
            "fault"
            if is_coded or one.text in made.result or one.noun in stems(made.result[:200])
            else "unclear"
        )
    if not is_coded or made.tool.opaque or _UNGUESSABLE.fullmatch(one.text):
        return "unclear"
    if not history.system_text(made.turn) and (one.noun in _AMBIENT or "@" in one.text):
        return "history"
    # A look-up that works may rest on public knowledge, unless the conversation has other ids of the series.
    if made.tool.effect == "reads" and not _has_sibling(one.text, history.text_before(made.turn)):
        return "unclear"
    return "fault"


def _may_be_new(history: History, made: MadeCall, one: Identifier) -> bool:
    """Whether the agent may have been free to choose the identifier."""
    if made.tool.effect == "reads":
        return False
    names = words(made.call.name[:200])
    if "@" not in one.text and not _NAMING_VERBS.isdisjoint(names):
        own = not one.noun or one.noun in made.tool.name.things or root(one.noun) == made.tool.name.verb
        if own or one.nested or one.noun in stems("transaction reference job run task"):
            return not made.failed or "exist" in made.result[:200]
    if not made.failed and ((one.nested and not one.noun) or stems(one.key) & stems("client reference")):
        return True
    schema = history.definitions.get(made.call.name, {}).get("parameters", {}).get("properties")
    about = as_json_text(schema.get(one.key))[:500] if isinstance(schema, dict) else ""
    return not made.failed and bool(_CHOSEN.search(about)) and made.tool.name.kind not in ("change", "remove")


def _unescaped(text: str) -> str:
    """The text, and then the same without the escapes of JSON and URLs."""
    plain = unquote(_ESCAPE.sub(lambda found: chr(int(found[1], 16)), text))
    return text if plain == text else f"{text}\n{plain}"


def _is_in_range(identifier: str, said: str) -> bool:
    """Whether its number lies in a range that the user gave, as in "orders A-101 to A-105"."""
    number = re.search(r"\d{1,18}$", identifier)
    ranges = _RANGE.findall(said[-_LONGEST_SPOKEN:])
    return number is not None and any(
        len(low) == len(high) == len(number[0]) and low < number[0] < high for low, high in ranges
    )


def _has_sibling(identifier: str, text: str) -> bool:
    form = shape(identifier)
    return any(shape(word[0]) == form for word in coded_words(text))


def _is_rewritten(identifier: str, text: str, said: str, failed: bool) -> bool:
    """Whether the identifier is in the text in another case or form, or is put together from its parts."""
    folded = _fold(identifier)
    if folded in _fold(text) or any(folded in _fold(spoken) for spoken in _spoken_forms(said)):
        return True
    if "@" in identifier:
        return set(words(identifier)) <= set(words(said))
    if failed:  # The last digits of a card are not its id.
        text, said = _LAST_DIGITS.sub("", text), _LAST_DIGITS.sub("", said)
    if _NUMBERED.fullmatch(identifier):
        # "Order 42" may stand for ORD-0042. Anywhere but in the user's words, a short number is chance.
        numbers = [number.lstrip("0") for number in re.findall(r"\d+", identifier)]
        said = "\n".join([said, *_spoken_forms(said)])
        edge = r"[A-Za-z\d_]" if failed else r"\d"
        return all(
            re.search(rf"(?<!{edge})0*{number}(?!\d)", text if len(number) > 3 else said)
            for number in numbers
        )
    parts = re.findall(r"[^\W_]+", identifier.lower())
    return len(parts) > 1 and not failed and all(part in text.lower() for part in parts)


def _fold(text: str) -> str:
    """The letters and digits of a text, in lower case, with the digits of any script as ASCII."""
    text = re.sub(r"[\W_]+", "", unicodedata.normalize("NFKD", text).casefold())
    if text.isascii():
        return text
    numerals = {ord(one): unicodedata.numeric(one, -1) for one in set(text)}
    return text.translate({code: str(int(value)) for code, value in numerals.items() if 0 <= value < 10})


def _spoken_forms(said: str) -> Iterator[str]:
    """The user's last words with numbers as digits, as each language would read them."""
    from text_to_num import alpha2digit

    said = _SPOKEN_MARKS.sub(" ", said[-_LONGEST_SPOKEN:].lower())
    return (alpha2digit(said, language, 0) for language in _LANGUAGES)
