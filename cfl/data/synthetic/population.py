"""The devices: how much each speaks, when it is in use, and what it likes to ask for."""

from __future__ import annotations

import numpy as np

from cfl.runtime import rng

ACTIVITY_SIGMA = 1.2  # log-normal: the busiest tenth of the devices makes nearly half of the requests
TRANSIENT_SHARE = 0.5  # of devices that come and go, at a drift of 1 or more
CYCLE_WEEKS = (30, 100)  # such a device is in use for one stretch of each cycle
IN_USE_SHARE = (0.3, 0.7)
TASTE_SHAPE = 0.7  # of the gamma weights on domains; below 1, each device favours a few


class Population:
    """Each device's traits, drawn once from the seed."""

    def __init__(self, devices: int, rate: float, drift: float, domains: int, seed: int) -> None:
        def draw(trait: str) -> np.random.Generator:
            return rng.generator(seed, "synthetic", trait)

        self.rate = rate * draw("activity").lognormal(-(ACTIVITY_SIGMA**2) / 2, ACTIVITY_SIGMA, devices)
        self.taste = draw("taste").gamma(TASTE_SHAPE, size=(devices, domains))
        self.habit_keys = draw("habits").integers(2**63, size=devices, dtype=np.uint64)
        transient = draw("transient").random(devices) < TRANSIENT_SHARE * min(drift, 1.0)
        self._in_use_share = np.where(transient, draw("in use").uniform(*IN_USE_SHARE, devices), 1.0)
        self._cycle = draw("cycle").uniform(*CYCLE_WEEKS, devices)
        self._phase = draw("phase").random(devices)

    def speakers(self, week: int, random: np.random.Generator) -> np.ndarray:
        """The device of each of this week's requests."""
        in_use = (self._phase + week / self._cycle) % 1.0 < self._in_use_share
        return np.repeat(np.arange(len(self.rate)), random.poisson(self.rate * in_use))

    def domains(self, speakers: np.ndarray, weights: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The domain of each request: the world's `weights` this week, bent by the device's taste."""
        cumulative = np.cumsum(self.taste * weights, axis=1)
        point = random.random(len(speakers)) * cumulative[speakers, -1]
        chosen = np.zeros(len(speakers), dtype=np.int64)
        for edge in cumulative.T[:-1]:
            chosen += edge[speakers] <= point
        return chosen
