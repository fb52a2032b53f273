"""A user's own repeated choice, read from TOML."""

import unicodedata
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from knowdo.core.calls import Json
from knowdo.core.settings import Settings, strict_json, validated
from knowdo.files.toml import read_toml

MAX_ACTIONS = 100
MAX_NAME = 100


class Tool(Settings):
    """The agent's real tool, and the argument that holds its choice."""

    name: str = Field(min_length=1)
    argument: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None

    @field_validator("parameters", mode="before")
    @classmethod
    def _from_json(cls, value: Any) -> Any:
        try:
            return strict_json(value)
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"not a JSON schema ({error})") from None

    def definition(self, options: tuple[str, ...]) -> Json:
        """In the Chat Completions shape. Without `parameters`, the choice is the only argument."""
        parameters = self.parameters or {
            "type": "object",
            "properties": {self.argument: {"type": "string", "enum": list(options)}},
            "required": [self.argument],
        }
        described = {"description": self.description} if self.description else {}
        return {"type": "function", "function": {"name": self.name, **described, "parameters": parameters}}


class Scenario(Settings):
    format: Literal[1] = 1
    task: str
    actions: dict[str, Annotated[float, Field(ge=-1e9, le=1e9)]]
    noise: float | None = Field(None, ge=0, le=1e9, strict=True)
    system: str | None = None
    tool: Tool | None = None

    @model_validator(mode="before")
    @classmethod
    def _tidy_names(cls, data: Any) -> Any:
        actions = data.get("actions")
        if not isinstance(actions, dict):
            return data
        tidy: dict[str, Any] = {}
        seen: set[str] = set()
        for written, value in actions.items():
            name = unicodedata.normalize("NFC", written.strip())
            if name in ("task", "system") and isinstance(value, str):
                raise ValueError(f"move {name} above [actions], or TOML takes it for an action")
            if isinstance(value, dict):
                raise ValueError(
                    f"actions.{name} is not a number; put a name that has a dot in double quotes"
                )
            if isinstance(value, bool):
                raise ValueError(f"actions.{name} is not a number; write a chance such as 0.4")
            if name == "noise":
                raise ValueError('move noise above [actions]; if it is an action, write it "Noise"')
            if not name or len(name) > MAX_NAME or not name.isprintable():
                raise ValueError(f"an action's name must be 1 to {MAX_NAME} printable characters")
            if name.casefold() in seen:
                raise ValueError(f"two actions are named {name!r}, but for case or spacing; rename one")
            seen.add(name.casefold())
            tidy[name] = value
        return {**data, "actions": tidy}

    @model_validator(mode="after")
    def _playable(self) -> Self:
        if not self.task.strip():
            raise ValueError("task is empty; say what the agent is choosing")
        if not 2 <= len(self.actions) <= MAX_ACTIONS:
            raise ValueError(f"[actions] needs 2 to {MAX_ACTIONS} entries, and has {len(self.actions)}")
        for name, value in self.actions.items():
            if self.noise is None and not 0 <= value <= 1:
                raise ValueError(
                    f"actions.{name} = {value:g} is not a chance between 0 and 1; "
                    "for other rewards, set noise above [actions]"
                )
        if self.tool and self.tool.parameters is not None:
            self._check_argument(self.tool.argument, self.tool.parameters)
        return self

    def _check_argument(self, argument: str, parameters: Json) -> None:
        properties = parameters.get("properties")
        schema = properties.get(argument) if isinstance(properties, dict) else None
        if not isinstance(schema, dict):
            raise ValueError(f"tool.argument {argument!r} is not among tool.parameters.properties")
        allowed = schema.get("enum")
        if isinstance(allowed, list) and set(map(str, allowed)) != set(self.actions):
            odd = sorted(set(map(str, allowed)) ^ set(self.actions))[0]
            raise ValueError(f"{odd!r} must be in both [actions] and the enum of {argument!r}, or in neither")


def read_scenario(path: Path) -> Scenario:
    return validated(Scenario, read_toml(path), str(path))
