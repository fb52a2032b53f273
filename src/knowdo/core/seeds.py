"""Independent random streams, each named by a path under the run's seed."""

import hashlib

import numpy as np

Rng = np.random.Generator


def derive_seed(*path: int | str) -> int:
    """A 63-bit seed that depends on `path` alone, on every platform."""
    digest = hashlib.sha256("\x1f".join(map(str, path)).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def stream(*path: int | str) -> Rng:
    """A random generator that depends on `path` alone."""
    return np.random.default_rng(derive_seed(*path))


def pick(rng: Rng, options: tuple[str, ...]) -> str:
    """One option at random. If there is only one, no random number is drawn."""
    return options[int(rng.integers(len(options)))] if len(options) > 1 else options[0]


def shuffled(rng: Rng, options: tuple[str, ...]) -> tuple[str, ...]:
    """The options in a random order."""
    return tuple(options[i] for i in rng.permutation(len(options)))
