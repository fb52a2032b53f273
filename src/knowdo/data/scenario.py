"""Reading a scenario: a TOML file that describes a user's own repeated choice and its rewards."""

import unicodedata
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from knowdo.core.conversation import ToolSpec
from knowdo.core.settings import Settings, strict_json, validated
from knowdo.core.types import Json
from knowdo.data.files import read_toml, unquoted

MAX_ACTIONS = 100
MAX_NAME = 100
MAX_CONTEXTS = 200
_MAX_REWARD = 1e9
_SLOT = "{context}"

Reward = Annotated[float, Field(ge=-_MAX_REWARD, le=_MAX_REWARD)]


class Function(Settings):
    """One of the agent's real tools."""

    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None

    @field_validator("parameters", mode="before")
    @classmethod
    def _from_json(cls, value: Any) -> Any:
        try:
            return strict_json(value)
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"not a JSON schema ({error})") from None

    def definition(self, options: tuple[str, ...]) -> ToolSpec:
        """The tool in the Chat Completions shape. `options` are the scenario's actions."""
        parameters = self.parameters or self._schema(options)
        described = {"description": self.description} if self.description else {}
        return {"type": "function", "function": {"name": self.name, **described, "parameters": parameters}}

    def _schema(self, options: tuple[str, ...]) -> Json:
        return {"type": "object", "properties": {}}


class Tool(Function):
    """The tool whose argument holds the choice. Without `parameters`, that is its only argument."""

    argument: str = Field(min_length=1)

    def _schema(self, options: tuple[str, ...]) -> Json:
        return {
            "type": "object",
            "properties": {self.argument: {"type": "string", "enum": list(options)}},
            "required": [self.argument],
        }


class ContextRewards(Settings):
    """A case that the agent may be shown, and the expected reward of each action in that case."""

    text: str
    rewards: dict[str, Reward]


class Scenario(Settings):
    """The task, the actions with their expected rewards, and optionally the agent's real prompt and tools."""

    format: Literal[1] = 1
    task: str
    actions: dict[str, Reward]
    noise: Annotated[float | None, Field(ge=0, le=1e9, strict=True), BeforeValidator(unquoted)] = None
    system: str | None = None
    prompt: str | None = None
    """The agent's whole user message, around `{context}`. If unset, knowdo writes one with the history."""
    tool: Tool | None = None
    tools: list[Function] | None = None
    """One tool for each action, if the choice is which tool to call."""
    contexts: list[ContextRewards] | None = None
    """Each has a reward for every action, in the order of `actions`."""

    @model_validator(mode="before")
    @classmethod
    def _tidy_names(cls, data: Any) -> Any:
        actions = data.get("actions")
        if isinstance(actions, dict):
            data = {**data, "actions": _tidy_rewards(actions, "actions")}
        return data if data.get("contexts") is None else _with_contexts(data)

    @model_validator(mode="after")
    def _playable(self) -> Self:
        if not self.task.strip():
            raise ValueError("task is empty; say what the agent is choosing")
        if not 2 <= len(self.actions) <= MAX_ACTIONS:
            raise ValueError(f"[actions] needs 2 to {MAX_ACTIONS} entries, and has {len(self.actions)}")
        tables = {f"context {n}: rewards": c.rewards for n, c in enumerate(self.contexts or (), 1)}
        for where, rewards in {**tables, "actions": self.actions}.items():
            for name, value in rewards.items():
                if self.noise is None and not 0 <= value <= 1:
                    raise ValueError(
                        f"{where}.{name} = {value:g} is not a chance between 0 and 1; "
                        "for other rewards, set noise above [actions]"
                    )
        if self.prompt is not None and _SLOT not in self.prompt:
            raise ValueError(f"prompt has no {_SLOT}; write it where the case's text goes")
        if self.prompt is not None and not self.contexts:
            raise ValueError(f"prompt needs [[contexts]], whose texts take the place of {_SLOT}")
        if self.tools is not None:
            self._check_tools([tool.name for tool in self.tools])
        if self.tool and self.tool.parameters is not None:
            self._check_argument(self.tool.argument, self.tool.parameters)
        return self

    def prompts(self) -> tuple[str, ...]:
        """The user message for each context. Empty if there is no `prompt`."""
        return tuple(self.prompt.replace(_SLOT, c.text) for c in self.contexts or ()) if self.prompt else ()

    def _check_tools(self, names: list[str]) -> None:
        if self.tool:
            raise ValueError("the choice is an argument of [tool] or one of [[tools]]; drop one of them")
        if odd := [
            name for name in (*names, *self.actions) if name not in self.actions or names.count(name) != 1
        ]:
            raise ValueError(f"{odd[0]!r} must be in [actions] and name exactly one of [[tools]]")

    def _check_argument(self, argument: str, parameters: Json) -> None:
        properties = parameters.get("properties")
        schema = properties.get(argument) if isinstance(properties, dict) else None
        if not isinstance(schema, dict):
            raise ValueError(f"tool.argument {argument!r} is not among tool.parameters.properties")
        allowed = schema.get("enum")
        if isinstance(allowed, list) and set(map(str, allowed)) != set(self.actions):
            odd = sorted(set(map(str, allowed)) ^ set(self.actions))[0]
            raise ValueError(f"{odd!r} must be in both [actions] and the enum of {argument!r}, or in neither")


def _tidy_rewards(rewards: dict[str, Any], where: str) -> dict[str, Any]:
    """The rewards under normalised action names. Raises ValueError for common mistakes in the TOML."""
    tidy: dict[str, Any] = {}
    seen: set[str] = set()
    above = "[actions]" if where == "actions" else "the first table"
    for written, value in rewards.items():
        name = unicodedata.normalize("NFC", written.strip())
        if name in ("task", "system", "prompt") and isinstance(value, str):
            raise ValueError(f"move {name} above {above}, or TOML takes it for an action")
        if isinstance(value, dict):
            raise ValueError(f"{where}.{name} is not a number; put a name that has a dot in double quotes")
        if isinstance(value, bool):
            raise ValueError(f"{where}.{name} is not a number; write a chance such as 0.4")
        if name == "noise":
            raise ValueError(f'move noise above {above}; if it is an action, write it "Noise"')
        if not name or len(name) > MAX_NAME or not name.isprintable():
            raise ValueError(f"an action's name must be 1 to {MAX_NAME} printable characters")
        if name.casefold() in seen:
            raise ValueError(f"two actions are named {name!r} apart from case or spacing; rename one")
        seen.add(name.casefold())
        tidy[name] = unquoted(value)
    return tidy


def _numbers(rewards: dict[str, Any], where: str) -> dict[str, float]:
    for name, value in rewards.items():
        if not isinstance(value, int | float) or not abs(value) <= _MAX_REWARD:
            raise ValueError(f"{where}.{name} is not a number within {_MAX_REWARD:g} of zero")
    return rewards


def _context(entry: Any, where: str) -> tuple[str, dict[str, float]]:
    """A context's text on one line, and its rewards, which may be under `rewards` or beside the text."""
    text = entry.get("text") if isinstance(entry, dict) else None
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f'{where} needs text = "...", which is what the agent is shown')
    if isinstance(entry.get("prompt"), str):
        raise ValueError(f"move prompt above the first table, or TOML takes it for a part of {where}")
    rewards = {key: value for key, value in entry.items() if key != "text"}
    if isinstance(nested := rewards.get("rewards"), dict):
        if others := [key for key in rewards if key != "rewards"]:
            raise ValueError(f"{where} has {others[0]!r} beside text and rewards; move or remove it")
        rewards = nested
    for key, value in rewards.items():
        if isinstance(value, dict) and not nested:
            raise ValueError(f"{where} has a table {key!r}; name it rewards, or quote a name that has a dot")
    return " ".join(text.split()), _numbers(_tidy_rewards(rewards, f"{where}: rewards"), f"{where}: rewards")


def _with_contexts(data: dict[str, Any]) -> dict[str, Any]:
    """Give every context a reward for every action. An action with no reward of its own gets its average."""
    entries, actions = data["contexts"], data.get("actions")
    if not isinstance(entries, list):
        raise ValueError("start each context with [[contexts]], in double brackets")
    if not 2 <= len(entries) <= MAX_CONTEXTS:
        raise ValueError(f"[[contexts]] needs 2 to {MAX_CONTEXTS} entries, and has {len(entries)}")
    contexts = [_context(entry, f"context {number}") for number, entry in enumerate(entries, 1)]
    if actions is None:
        actions = list(dict.fromkeys(name for _, rewards in contexts for name in rewards))
    if isinstance(actions, list) and all(isinstance(name, str) for name in actions):
        names, usual = list(_tidy_rewards(dict.fromkeys(actions), "actions")), {}
    elif isinstance(actions, dict):
        names, usual = list(actions), _numbers(actions, "actions")
    else:
        raise ValueError("actions must be a list of names, or a table of names and their rewards")

    full: dict[str, dict[str, float]] = {}
    for number, (text, given) in enumerate(contexts, 1):
        if text in full:
            raise ValueError(f"context {number} repeats the text of context {list(full).index(text) + 1}")
        if odd := [name for name in given if name not in names]:
            raise ValueError(f"context {number} has a reward for {odd[0]!r}, which is not among the actions")
        rewards = usual | given
        if missing := [name for name in names if name not in rewards]:
            raise ValueError(f"context {number} has no reward for {missing[0]!r}, and [actions] gives none")
        full[text] = {name: rewards[name] for name in names}
    return {
        **data,
        "actions": usual or {name: fmean(rewards[name] for rewards in full.values()) for name in names},
        "contexts": [{"text": text, "rewards": rewards} for text, rewards in full.items()],
    }


def read_scenario(path: Path) -> Scenario:
    """Read and validate a scenario file."""
    return validated(Scenario, read_toml(path), str(path))
