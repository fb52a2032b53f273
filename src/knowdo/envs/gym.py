"""A user's Gymnasium environment, as text and named actions. What it does wrong is bad input."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

from gymnasium.spaces import Discrete

from knowdo.core.errors import one_line, user_code_errors

MOST_ACTIONS, LONGEST_TEXT = 1000, 200_000
_IN_PLAY: "WeakValueDictionary[int, TextEnv]" = WeakValueDictionary()


class TextEnv:
    """`options` is empty where any text is an action. `best` is the truth, which no agent is shown."""

    def __init__(self, name: str, make: Callable[[], Any], seed: int) -> None:
        self._name, self._names = f"The environment {name}", None
        with user_code_errors(self._name, "starting"):
            self._env = make()
            if _IN_PLAY.setdefault(id(self._env), self) is not self:
                raise ValueError("each episode needs an object of its own, and this one is in play")
            self._see(*self._env.reset(seed=seed))
        self.over = False

    def step(self, action: str) -> float:
        with user_code_errors(self._name, f"the action {one_line(action, 40)!r}"):
            seen, reward, ended, cut, info = self._env.step(self._codes.get(action, action))
            if not math.isfinite(reward := float(reward)):
                raise ValueError("its reward is not a finite number")
            self.over = bool(ended or cut)
            if not self.over:
                self._see(seen, info)
        return float(reward)

    def close(self) -> None:
        with user_code_errors(self._name, "closing"):
            _IN_PLAY.pop(id(self._env), None)
            getattr(self._env, "close", bool)()

    def _see(self, seen: object, info: Mapping[str, Any]) -> None:
        if not isinstance(seen, str) or len(seen) > LONGEST_TEXT:
            raise TypeError(f"an observation must be a string of up to {LONGEST_TEXT:,} characters")
        names, space = (
            info.get("actions", info.get("admissible_commands", self._names)),
            getattr(self._env, "action_space", None),
        )
        self._names = names
        self.text, self._codes = seen, dict[str, int]()
        if isinstance(space, Discrete):
            codes = range(int(space.start), int(space.start + space.n))
            if names is not None and len(names) != len(codes):
                raise ValueError(f"info['actions'] must name all {len(codes)} actions; use an action_mask")
            rows = zip(codes if names is None else names, codes, info.get("action_mask", codes), strict=True)
            self._codes = {str(n): code for n, code, legal in rows if legal or "action_mask" not in info}
            names = list(self._codes)
        self.options = tuple(dict.fromkeys(map(str, () if names is None else names)))
        if isinstance(names, str) or (names is not None and not 0 < len(self.options) <= MOST_ACTIONS):
            raise ValueError(f"a state must have a list of 1 to {MOST_ACTIONS:,} legal actions")
        if len({option.casefold() for option in self.options}) < len(self.options):
            raise ValueError("two actions differ only in case, which replies are not read by")
        self.best = self._named(info.get("best"))

    def _named(self, best: Any) -> tuple[str, ...]:
        best = best.tolist() if hasattr(best, "tolist") else best
        given: Iterable[Any] = (
            () if best is None else best if isinstance(best, list | tuple | set) else [best]
        )
        by_code = {code: name for name, code in self._codes.items()}
        names = {one if isinstance(one, str) else by_code.get(one, str(one)) for one in given}
        if not names <= set(self.options):
            raise ValueError("info['best'] must be among the state's legal actions, which must be listed")
        return tuple(sorted(names))
