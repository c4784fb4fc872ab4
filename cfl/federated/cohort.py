"""Who trains in a round, and on what."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import numpy as np

from cfl import rng
from cfl.config.schema import FederatedConfig
from cfl.continual.buffers import Buffers
from cfl.data.base import FederatedData, RowIndex
from cfl.engines.base import DeviceJob, Step


class Cohorts:
    """Draws one window's cohorts. Once built, its cost does not depend on the size of the population."""

    def __init__(
        self, config: FederatedConfig, seed: int, train: RowIndex, buffers: Buffers, window: int
    ) -> None:
        self.config, self.seed, self.train, self.buffers, self.window = config, seed, train, buffers, window
        self.static = config.schedule == "static"
        counts = train.counts()
        held = counts.sum(1) if self.static else counts[:, window - 1]
        self.eligible = np.flatnonzero(held + buffers.sizes() if config.include_idle_devices else held)

    def sample(self, round_index: int) -> list[DeviceJob]:
        """A cohort drawn without replacement, in order of device."""
        size = min(self.config.cohort_size, len(self.eligible))
        generator = rng.generator(self.seed, "cohort", self.window, round_index)
        devices = np.sort(generator.choice(self.eligible, size, replace=False))
        return [self._job(device, round_index) for device in devices.tolist()]

    def _job(self, device: int, round_index: int) -> DeviceJob:
        config, where = self.config, (self.window, round_index, device)
        generator = rng.generator(self.seed, "batches", *where)
        new = self.train.of(device, None if self.static else self.window)
        rows = generator.permutation(np.concatenate([new, self.buffers.of(device)]))
        rows = rows[: config.max_examples_per_device]
        steps: list[Step] = []
        for epoch in range(config.local_epochs):
            rows = generator.permutation(rows) if epoch else rows
            for start in range(0, len(rows), config.client_batch_size):
                batch = rows[start : start + config.client_batch_size]
                steps.append(Step(batch, rng.key(self.seed, "step", *where, len(steps))))
        return DeviceJob(
            device, float(len(rows)) if config.weighting == "examples" else 1.0, len(rows), steps
        )


def share_out(jobs: Sequence[DeviceJob], data: FederatedData, ranks: int) -> list[list[int]]:
    """Each rank's jobs, by position: the largest job first, always to the rank with the least work so far."""
    if ranks == 1:
        return [list(range(len(jobs)))]
    work = [data.work(np.concatenate([step.rows for step in job.steps])) for job in jobs]
    loads = [(0, rank) for rank in range(ranks)]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for position in sorted(range(len(jobs)), key=lambda i: -work[i]):
        load, rank = heapq.heappop(loads)
        shares[rank].append(position)
        heapq.heappush(loads, (load + work[position], rank))
    return shares
