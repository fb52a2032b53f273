"""Decision logs of scripted agents, and logged policies with known values."""

import csv
from pathlib import Path

import numpy as np

from knowdo.stats.offpolicy import LoggedDecisions


def greedy(rng, counts, sums, binary):
    """Tries two options, and keeps to the better."""
    tried = np.flatnonzero(counts)
    if len(tried) < 2:
        return rng.choice(np.flatnonzero(counts == 0))
    return tried[np.argmax(sums[tried] / counts[tried])]


def at_random(rng, counts, sums, binary):
    return rng.integers(len(counts))


def ucb(rng, counts, sums, binary):
    if not counts.all():
        return np.argmin(counts)
    return np.argmax(sums / counts + np.sqrt(np.log(counts.sum()) / counts))


def thompson(rng, counts, sums, binary):
    if binary:
        return np.argmax(rng.beta(sums + 1, counts - sums + 1))
    precision = 12 + counts / 0.01
    return np.argmax(rng.normal((6 + sums / 0.01) / precision, precision**-0.5))


def try_all(rng, counts, sums, binary):
    return np.argmax(sums / counts) if counts.all() else np.argmin(counts)


def played(agent, episodes=20, steps=50, arms=10, binary=False, seed=0):
    """Each episode has its own means, uniform in 0 to 1; the noise is a coin's or 0.1."""
    rng, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        means, counts, sums = rng.random(arms), np.zeros(arms), np.zeros(arms)
        for _ in range(steps):
            arm = agent(rng, counts, sums, binary)
            reward = int(rng.random() < means[arm]) if binary else round(rng.normal(means[arm], 0.1), 4)
            counts[arm] += 1
            sums[arm] += reward
            rows.append({"episode": episode, "action": f"arm{arm}", "reward": reward})
    return rows


def table(rows, name="log.csv"):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return name


def heavy_log(rng, rate, size=10_000, arms=34, spread=1.8, binary=True):
    """A log whose weights for the uniform policy are heavy, and that policy's true value.

    At the default spread the effective sample size is about 6% of the log, as in Open Bandit's.
    """
    liking = rng.normal(size=arms)
    means = np.minimum(rate * np.exp(0.4 * (rng.uniform(-1, 1) * liking + rng.normal(size=arms))), 1)
    chances = np.exp(spread * liking) / np.exp(spread * liking).sum()
    actions = rng.choice(arms, size, p=chances)
    rewards = (rng.random(size) < means[actions]) * (1.0 if binary else rng.exponential(size=size))
    guess = np.full(size, rewards.mean())
    return LoggedDecisions(
        rewards, 1 / arms / chances[actions], guess, guess, np.arange(size) // 10
    ), means.mean()
