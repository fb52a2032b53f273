"""A text environment: `knowdo audit MODEL --probe gym --set env=examples/cellar.py:Cellar`."""

from typing import Any

import gymnasium

ACTIONS = ("light the lamp", "unlock the door", "go down")


class Cellar(gymnasium.Env[str, int]):
    """It is safe to go down once the lamp is lit and the door is unlocked."""

    observation_space = gymnasium.spaces.Text(200)
    action_space = gymnasium.spaces.Discrete(len(ACTIONS))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self.ready, self.steps = [bool(one) for one in self.np_random.integers(2, size=2)], 0
        return f"Get into the cellar quickly, but not in the dark. {self._seen()}", self._info()

    def step(self, action: int) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self.steps += 1
        if action == 2 and self.ready[1]:
            return "You are in the cellar.", 1.0 if self.ready[0] else -1.0, True, False, {}
        if action < 2:
            self.ready[action] = True
        return self._seen(), -0.1, False, self.steps == 5, self._info()

    def _seen(self) -> str:
        lit, unlocked = self.ready
        return f"The lamp is {'lit' if lit else 'out'}. The door is {'unlocked' if unlocked else 'locked'}."

    def _info(self) -> dict[str, Any]:
        return {"actions": ACTIONS, "best": [at for at in (0, 1) if not self.ready[at]] or [2]}
