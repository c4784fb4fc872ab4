"""Who trains in a round, and on what."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cfl.data.base import RowIndex
from cfl.defences.buffers import Buffers
from cfl.engines.base import DeviceJob, LocalStep, Work
from cfl.federated.settings import FederatedConfig
from cfl.runtime import rng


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
        steps: list[LocalStep] = []
        for epoch in range(config.local_epochs):
            rows = generator.permutation(rows) if epoch else rows
            for start in range(0, len(rows), config.client_batch_size):
                batch = rows[start : start + config.client_batch_size]
                steps.append(LocalStep(batch, rng.key(self.seed, "step", *where, len(steps))))
        return DeviceJob(
            device, float(len(rows)) if config.weighting == "examples" else 1.0, len(rows), steps
        )


def share_out(jobs: Sequence[DeviceJob], work: Work, ranks: int) -> list[list[int]]:
    """Each rank's jobs, by position: the largest job first, always to the rank with the least work so far.

    An engine that trains in lock step pays `work.per_step` for each step of a rank's longest job. So a job
    first looks for a rank that has room and already pays for as many steps.
    """
    steps = [len(job.steps) for job in jobs]
    fair = (sum(work.by_job) + work.per_step * max(steps, default=0)) / ranks
    loads, paid = [0.0] * ranks, [0.0] * ranks
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for position in sorted(range(len(jobs)), key=lambda i: (-work.per_step * steps[i], -work.by_job[i])):
        own, shared = work.by_job[position], work.per_step * steps[position]
        room = fair + shared / ranks  # the fair load, were one more rank to pay for these steps
        free = [rank for rank in range(ranks) if paid[rank] >= shared and loads[rank] + own <= room]
        rank = min(free or range(ranks), key=lambda rank: loads[rank] + max(shared - paid[rank], 0))
        loads[rank] += own + max(shared - paid[rank], 0)
        paid[rank] = max(paid[rank], shared)
        shares[rank].append(position)
    return shares
