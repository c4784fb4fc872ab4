"""The sampler seam: who is in a cohort, and who reports back."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cfl.runtime.stateful import Stateful


@dataclass(frozen=True)
class Candidates:
    """The devices that could join a round."""

    devices: np.ndarray
    """Their numbers, rising."""
    examples: np.ndarray
    """How many each holds, kept ones included."""
    cohort_size: int
    """`federated.cohort_size`. There may be fewer devices."""
    window: int
    round: int


class Sampler(Stateful):
    """Draws uniformly without replacement. Draw only from `rng`, so that runs repeat."""

    def sample(self, candidates: Candidates, rng: np.random.Generator) -> np.ndarray:
        """The cohort: distinct numbers out of `candidates.devices`."""
        size = min(candidates.cohort_size, len(candidates.devices))
        return rng.choice(candidates.devices, size, replace=False)

    def reporting(self, cohort: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Those of the cohort whose deltas reach the server."""
        return cohort
