"""Wrapping a user's Gymnasium environment as text and named actions. Its errors are reported as bad input."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

from gymnasium.spaces import Discrete

from knowdo.core.errors import one_line, user_code_errors

MAX_ACTIONS, MAX_TEXT = 1000, 200_000
_IN_USE: "WeakValueDictionary[int, TextEnv]" = WeakValueDictionary()


class TextEnv:
    """One episode of a user's environment.

    `text` is the current observation, and `options` its legal actions, or empty if any text is an action.
    `best` holds the right actions, which no agent is shown.
    """

    def __init__(self, name: str, make: Callable[[], Any], seed: int) -> None:
        self._name, self._names = f"The environment {name}", None
        with user_code_errors(self._name, "starting"):
            self._env = make()
            if _IN_USE.setdefault(id(self._env), self) is not self:
                raise ValueError("each episode needs an object of its own, and this one is still in use")
            self._observe(*self._env.reset(seed=seed))
        self.over = False

    def step(self, action: str) -> float:
        """Take an action and return its reward. `over` says whether the episode has ended."""
        with user_code_errors(self._name, f"the action {one_line(action, 40)!r}"):
            observation, reward, terminated, truncated, info = self._env.step(self._codes.get(action, action))
            if not math.isfinite(reward := float(reward)):
                raise ValueError("its reward is not a finite number")
            self.over = bool(terminated or truncated)
            if not self.over:
                self._observe(observation, info)
        return float(reward)

    def close(self) -> None:
        """Close the user's environment."""
        with user_code_errors(self._name, "closing"):
            _IN_USE.pop(id(self._env), None)
            getattr(self._env, "close", bool)()

    def _observe(self, observation: object, info: Mapping[str, Any]) -> None:
        if not isinstance(observation, str) or len(observation) > MAX_TEXT:
            raise TypeError(f"an observation must be a string of up to {MAX_TEXT:,} characters")
        names, space = (
            info.get("actions", info.get("admissible_commands", self._names)),
            getattr(self._env, "action_space", None),
        )
        self._names = names
        self.text, self._codes = observation, dict[str, int]()
        if isinstance(space, Discrete):
            codes = range(int(space.start), int(space.start + space.n))
            if names is not None and len(names) != len(codes):
                raise ValueError(f"info['actions'] must name all {len(codes)} actions; use an action_mask")
            rows = zip(codes if names is None else names, codes, info.get("action_mask", codes), strict=True)
            self._codes = {str(n): code for n, code, legal in rows if legal or "action_mask" not in info}
            names = list(self._codes)
        self.options = tuple(dict.fromkeys(map(str, () if names is None else names)))
        if isinstance(names, str) or (names is not None and not 0 < len(self.options) <= MAX_ACTIONS):
            raise ValueError(f"a state must have a list of 1 to {MAX_ACTIONS:,} legal actions")
        if len({option.casefold() for option in self.options}) < len(self.options):
            raise ValueError("two actions differ only in case, and case is ignored in replies")
        self.best = self._best_actions(info.get("best"))

    def _best_actions(self, best: Any) -> tuple[str, ...]:
        best = best.tolist() if hasattr(best, "tolist") else best
        given: Iterable[Any] = (
            () if best is None else best if isinstance(best, list | tuple | set) else [best]
        )
        by_code = {code: name for name, code in self._codes.items()}
        names = {one if isinstance(one, str) else by_code.get(one, str(one)) for one in given}
        if not names <= set(self.options):
            raise ValueError("info['best'] must be among the state's legal actions, which must be listed")
        return tuple(sorted(names))
