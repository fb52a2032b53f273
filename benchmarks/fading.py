"""How much traffic `explore` forces onto an option that has stopped working, with and without fading."""

import tempfile
from pathlib import Path

import numpy as np

from knowdo.core.agent import Choice
from knowdo.core.history import History
from knowdo.data.guard_db import Store, prepare
from knowdo.envs.policies import chances_of_best
from knowdo.guard.settings import GuardSettings
from knowdo.guard.state import memory

OPTIONS, OWN, BUDGET = ("billing", "infra", "legal"), "billing", 0.2
BEFORE, AFTER = (0.5, 0.8, 0.3), (0.5, 0.05, 0.3)
STEADY, CHANGED, SEEDS = 5000, 1000, 10


def forced(seed: int, fades: bool) -> list[bool]:
    """For each request, whether it was sent to infra. Without fading, a plain history holds the rewards."""
    rng, history, sent = np.random.default_rng(seed), History(), []
    with tempfile.TemporaryDirectory() as folder:
        store = Store(prepare(Path(folder)))
        store.db.execute("BEGIN")
        for step in range(STEADY + CHANGED):
            action = OWN
            if rng.random() < BUDGET:
                if fades:
                    history = memory.with_history(
                        memory.read_rewards(store.db, ""), Choice(OPTIONS), "", False
                    ).history
                action = rng.choice(OPTIONS, p=[*chances_of_best(OPTIONS, history, (), rng).values()]).item()
            reward = float(rng.random() < (BEFORE if step < STEADY else AFTER)[OPTIONS.index(action)])
            if fades:
                memory.learn_reward(store.db, "", "", action, reward, GuardSettings().keep_rewards)
            else:
                history = history.then(action, reward)
            sent.append(action == "infra")
        store.close()
    return sent


if __name__ == "__main__":
    for fades in (False, True):
        runs = np.array([forced(seed, fades) for seed in range(SEEDS)])
        print("With fading" if fades else "Without fading")
        for start, end in ((-2000, 0), (0, 100), (100, 500), (500, 1000)):
            shares = 100 * runs[:, STEADY + start : STEADY + end].mean(axis=1)
            print(f"  {start} to {end}: {shares.mean():.1f}% ({shares.min():.1f} to {shares.max():.1f})")
