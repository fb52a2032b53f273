"""Decision logs with a known truth, written as a guard writes them."""

from contextlib import closing
from pathlib import Path

import numpy as np

from knowdo.data.guard_db import Store, prepare
from knowdo.guard.settings import GuardSettings
from knowdo.guard.state.decision_log import DecisionLog, DecisionRow
from knowdo.guard.status.window import Categorical, Window

START = 1_800_000_000.0
MEANS = {"billing": 0.3, "infra": 0.8, "legal": 0.5}
OPTIONS = tuple(MEANS)
SEARCH = {"type": "function", "function": {"name": "search", "description": "Search the web."}}


def entry(traffic="guarded", kind="choice", **more):
    usual = {"outcome": "ok", "status": 200, "calls": 1, "input_tokens": 100, "output_tokens": 10}
    if kind == "choice":
        usual |= {"choice": "route", "options": OPTIONS, "proposed": "billing", "sent": "billing"}
    if kind == "tools":
        usual |= {"tools": (SEARCH,)}
    return DecisionRow("chat", "m", traffic, kind, **usual | {"seconds": 0.2, "holdout": 0.5} | more)


def record(store, rows, **settings):
    """Each row is an entry, a reward and perhaps a correction. They come a second apart."""
    trail = DecisionLog(store, GuardSettings(**{"keep_text": True, **settings}))
    (earlier,) = store.db.execute("SELECT count(*) FROM decisions").fetchone()
    for at, (one, reward, *correction) in enumerate(rows, earlier):
        one.time = START + at
        trail.write(one, str, last=one.outcome is not None)
        if reward is not None or correction:
            trail.feedback(one.id, reward, *correction or [None])


def written(rows, folder="guard", **settings):
    path = prepare(Path(folder))
    with closing(Store(path)) as store:
        store.db.execute("PRAGMA synchronous = OFF")
        record(store, rows, **settings)
    return path


def routed(n, seed=0, holdout=0.0, chances=(1 / 3,) * 3, budget=0.5, side="guarded"):
    """An agent that always proposes billing, with a remedy that draws by `chances` in a share `budget`."""
    rng = np.random.default_rng(seed)
    for _ in range(n):
        mixed = budget * np.array(chances) + (1 - budget) * np.eye(3)[0]
        drawn = OPTIONS[at := rng.choice(3, p=mixed)]
        did = {"chooser": "explore", "changed": True} if at else {}
        did["acts"] = ({"remedy": "explore", "did": "overrode" if at else "kept"},)
        if rng.random() < holdout:
            one = entry("holdout")
        elif side == "shadow":
            one = entry("shadow", would=drawn, propensity=float(mixed[at]), **did)
        else:
            one = entry(sent=drawn, propensity=float(mixed[at]), **did)
        one.holdout = holdout
        yield one, float(rng.random() < MEANS[one.sent])


def simulated(rng, n, effect=0.0, length=1, share=0.2, base=0.4, fed=1.0, shift=0.0):
    """A window in which an episode's decisions are alike. `share` and `base` may differ by episode."""
    units = np.sort(rng.integers(0, n // length, n)) if length > 1 else np.arange(n)
    held = (rng.random(n // length) < share)[units]
    shares = np.broadcast_to(share, n // length)[units]
    mood = rng.choice([-0.25, 0.25], n // length)[units] * (length > 1)
    chance = np.broadcast_to(base, n // length)[units] + mood + effect * ~held
    reward = np.where(rng.random(n) < fed, 1.0 * (rng.random(n) < chance), np.nan)
    late = np.arange(n) >= 0.75 * n
    proposed = np.where(rng.random(n) < 0.4 + mood + shift * late, 1, rng.integers(2, 6, n))
    one, size = np.ones(n, int), rng.lognormal(6, 1, n) * (1 + 2 * mood)
    names = {
        "traffic": Categorical(1 + held, [None, "guarded", "holdout"]),
        "trial": Categorical(np.unique(shares, return_inverse=True)[1] * (shares > 0) + (shares > 0), []),
        "kind": Categorical(one, [None, "choice"]),
        "choice": Categorical(one, [None, "route"]),
        "episode": Categorical((1 + units) * (length > 1), []),
        "proposed": Categorical(proposed, [None, *"abcde"]),
        "chooser": Categorical(1 * (rng.random(n) < 0.3 + mood), [None, "explore"]),
        "task_class": Categorical(rng.integers(1, 3, n), [None, "internal", "external"]),
    }
    numbers = {
        "time": np.arange(n),
        "ended": one,
        "aside": 0 * one,
        "reward": reward,
        "calls": 1 + rng.poisson(0.2, n),
    }
    numbers |= {"input_tokens": size, "output_tokens": size / 9, "seconds": rng.lognormal(0, 1, n)}
    numbers |= {"tool_calls": rng.poisson(0.5, n), "added_calls": 0 * one, "added_tokens": 0 * one}
    return Window({name: own.astype(float) for name, own in numbers.items()}, names, units)
