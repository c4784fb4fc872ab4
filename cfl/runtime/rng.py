"""Randomness derived from names, never drawn from a shared stream.

A key is a hash of (seed, purpose, window, round, device, ...), so a draw does not depend on what was
drawn before it, on the number of ranks, or on whether the run was resumed.
"""

from __future__ import annotations

import hashlib

import numpy as np


def key(*parts: int | str | np.integer) -> int:
    """A 63-bit key that is a pure function of `parts`."""
    text = "\x1f".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def generator(*parts: int | str | np.integer) -> np.random.Generator:
    """A NumPy generator that is a pure function of `parts`."""
    return np.random.default_rng(key(*parts))


def mix(keys: np.ndarray, salt: np.ndarray | int) -> np.ndarray:
    """New uint64 keys, one for each of `keys`: the `salt`-th output of SplitMix64 seeded with it."""
    step = np.atleast_1d(salt).astype(np.uint64) + np.uint64(1)
    x = keys.astype(np.uint64) + step * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniform(keys: np.ndarray, salt: np.ndarray | int) -> np.ndarray:
    """One float in [0, 1) for each of `keys`."""
    return (mix(keys, salt) >> np.uint64(11)) * 2.0**-53
