"""Works out from a tool's name what it does, and which of an episode's tools a step refers to."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache

from knowdo.core.words import VERB_KINDS, kind_of, root, stems, words
from knowdo.scans.intents.steps import Step
from knowdo.traces.episodes import Episode

_LONGEST_NAME = 100  # characters of a name
_NOTES = re.compile(
    r"\b(?:think|thinking|sequentialthinking|thought|reflect|scratchpad|todos?|plan$|memory)\b"
)
_GENERAL = re.compile(
    r"\b(?:bash|shell|terminal|command|cmd|exec|execute|python|repl|interpreter|code|sql|http|api|browser"
    r"|computer|editor|delegate|subagent|assistant|invoke|parallel|batch)\b|^(?:task|agent|run|send request)$"
    r"|^(?:transfer|handoff) (?!.*human|funds|money|balance)"
)
_NAME = r"[`*'\"]*(?P<name>[A-Za-z][\w.-]{0,80}\w)(?:\(\))?(?P<closed>[`*'\"]*)"
_NAMING = re.compile(
    r"(?:^(?:call|us|invok|run|runn|try|execut)(?:e|ing)?|^make (?:use of|a call to)"
    r"|\b(?:using|with|via|calling))"
    rf" (?:the )?(?P<before>tool |function )?{_NAME}(?P<after> tool| function)?",
    re.I,
)

_BARE = re.compile(r"(?: now| next| first)?\W*$")
_DIRECT_OBJECT = re.compile(
    r"\w+(?: (?:up|for|at|into|on))?(?: (?:the|more) (?:details|availability|contents?) (?:of|for))?"
    r".*?(?= (?:of|for|to|in|on|with|from|using|as|since|that|if|whether)\b|,|$)"
)


@dataclass(frozen=True, slots=True)
class ToolName:
    """What a tool's name says about it."""

    name: str
    key: str
    """The name without namespace, case or separators."""
    kind: str
    """The kind of action, such as "read" or "remove", or "" if the name holds no known verb."""
    verb: str
    """The root of that verb."""
    stems: frozenset[str]
    things: frozenset[str]
    """The stems of the name apart from its verb, which say what it acts on."""
    general: bool
    """It can do nearly anything, as a shell or a sub-agent can."""
    notes: bool
    """It only records thoughts or plans."""


@lru_cache(maxsize=4096)
def _parse_name(name: str) -> ToolName:
    parts = words(re.split(r"__|[./:]", name)[-1]) or words(name)
    verb = next((part for part in parts if part in VERB_KINDS), "")
    spaced = " ".join(parts)
    every = stems(name)
    general, notes = bool(_GENERAL.search(spaced)), bool(_NOTES.search(spaced))
    kind = kind_of(verb, spaced)
    return ToolName(name, "".join(parts), kind, root(verb), every, every - stems(verb), general, notes)


def parse_tool(name: str) -> ToolName:
    """Parse a tool's name."""
    return _parse_name(name[:_LONGEST_NAME])


class Toolbox:
    """The tools that an episode offers or calls. Most turns never need them, so they are parsed on demand."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        # By a step's phrase, since the checks ask about each step many times.
        self._named: dict[str, ToolName | None] = {}
        self._described: dict[str, ToolName | None] = {}

    @cached_property
    def _schemas(self) -> dict[str, object]:
        functions = [_nested_get(offer, "function") or offer for offer in self._episode.tools]
        return {name: each for each in functions if isinstance(name := _nested_get(each, "name"), str)}

    @cached_property
    def known(self) -> dict[str, ToolName]:
        """Every tool that is offered or called, by its key."""
        called = (call.name for turn in self._episode.turns for call in turn.calls)
        return {each.key: each for each in map(parse_tool, dict.fromkeys([*self._schemas, *called]))}

    @cached_property
    def _by_kind(self) -> dict[str, list[ToolName]]:
        kinds: dict[str, list[ToolName]] = {}
        for each in self.known.values():
            if not each.notes:
                kinds.setdefault(each.kind, []).append(each)
        return kinds

    def of_kind(self, kind: str) -> list[ToolName]:
        """The tools that perform this kind of action."""
        return self._by_kind.get(kind, [])[:1000]

    def choices(self, name: str, parameter: str) -> list[str]:
        """The values of a parameter's `enum`, if its schema has one."""
        values = _nested_get(self._schemas.get(name), "parameters", "properties", parameter, "enum")
        return [value for value in values[:200] if isinstance(value, str)] if isinstance(values, list) else []

    def named(self, step: Step) -> ToolName | None:
        """The tool that the step mentions by name, if any.

        An unknown name needs more evidence, since an agent that writes code also speaks of calling functions.
        """
        if step.phrase not in self._named:
            self._named[step.phrase] = self._find_named(step)
        return self._named[step.phrase]

    def _find_named(self, step: Step) -> ToolName | None:
        for match in _NAMING.finditer(step.phrase):
            name, label = match["name"], (match["before"] or match["after"] or "").strip()
            coded = "_" in name or "`" in match["closed"] or not (name.islower() or name.istitle())
            if (known := self.known.get(parse_tool(name).key)) and (coded or label or name == known.name):
                if coded or label or match.start() == 0:
                    return known
            elif ("_" in name or "`" in match["closed"]) and (label == "tool" or self._unlisted(step, match)):
                return parse_tool(name)
        return None

    def _unlisted(self, step: Step, match: re.Match[str]) -> bool:
        """Whether the log lists no tools, the agent writes no code, and the step is just "I'll call
        get_order".
        """
        if self._episode.tools or match.start() or match["before"] or match["after"]:
            return False
        codes = any(each.general or "file" in each.key for each in self.known.values())
        return step.verb in ("call", "calling") and not codes and bool(_BARE.match(step.phrase, match.end()))

    def described(self, step: Step) -> ToolName | None:
        """The tool of the step's kind whose name the step's words fit best, if one does."""
        if step.phrase not in self._described:
            self._described[step.phrase] = self._find_described(step)
        return self._described[step.phrase]

    def _find_described(self, step: Step) -> ToolName | None:
        if not step.kind:
            return None
        if (exact := self.known.get(step.verb)) is not None:
            return exact
        # "The status of your flight" may be read from anywhere, so a read goes by its direct object.
        direct = _DIRECT_OBJECT.match(step.phrase) if step.kind == "read" else None
        if direct and step.phrase.startswith(" of ", direct.end()):
            return None
        said = stems(direct[0] if direct else step.phrase)
        fits = [each for each in self.of_kind(step.kind) if each.things & said]
        return max(fits, key=lambda each: (len(each.stems & said), -len(each.stems)), default=None)


def _nested_get(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
