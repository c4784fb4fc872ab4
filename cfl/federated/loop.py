"""Continual federated averaging, as in Dupuy et al., "Quantifying Catastrophic Forgetting in Continual
Federated Learning": in each window, several rounds; in each round, a cohort whose deltas the server averages.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cfl.callbacks.base import Callback, Round
from cfl.commands.keys import FitConfig
from cfl.defences.buffers import Buffers
from cfl.defences.replay import ReplayStrategy
from cfl.engines.base import CohortUpdate, DeviceJob, Engine
from cfl.errors import CflError, require
from cfl.federated.cohort import Cohorts, share_out
from cfl.federated.server import Server
from cfl.federated.state import Losses, State
from cfl.metrics.fgt import ratio
from cfl.runs.checkpoint import Checkpoints
from cfl.runs.folder import RunFolder
from cfl.runtime import rng
from cfl.runtime.modes import evaluating, seeded
from cfl.runtime.ranks import Ranks
from cfl.runtime.signals import StopRequest, stopped
from cfl.runtime.weights import norm

log = logging.getLogger(__name__)

LOWER_THE_RATES = "Lower --federated.client_lr or the server's rate, or set --federated.client_clip_norm."


class Simulation:
    """One run. Callbacks read its `config`, `data`, `model`, `weights`, `engine`, `state`, `ranks` and `folder`."""

    def __init__(
        self,
        config: FitConfig,
        engine: Engine,
        replay: ReplayStrategy,
        callbacks: list[Callback],
        ranks: Ranks,
        folder: RunFolder,
        stop: StopRequest,
    ) -> None:
        self.config, self.engine, self.replay, self.ranks, self.folder = config, engine, replay, ranks, folder
        self.model, self.data, self.weights = engine.module, engine.data, engine.weights
        partition = self.data.partition
        self.state = State(
            Server(self.weights, config.federated.server_optimizer),
            callbacks,
            Buffers.empty(len(partition.device_ids)),
            Losses(partition.test),
            Losses(partition.validation),
        )
        self.summary: dict[str, Any] = {}
        self._stop, self._checkpoints = stop, Checkpoints(folder.path)
        self._clock = self._saved_at = time.monotonic()

    def run(self) -> None:
        state, train, settings = self.state, self.data.partition.train, self.config.federated
        self._clock = self._saved_at = time.monotonic()
        if not state.losses.sums:
            self._evaluate()
        self._stop.deferring = True
        self.notify("on_fit_start")
        for window in range(state.window, train.windows + 1):
            cohorts = Cohorts(settings, self.config.seed, train, state.buffers, window)
            if len(state.rounds) == (window - 1) * settings.rounds_per_window:
                self.notify("on_window_start", window)
            while len(state.rounds) < window * settings.rounds_per_window:
                self._round(cohorts, len(state.rounds) + 1)
            self._evaluate()
            self.notify("on_window_end", window)
            self._end_window(window)
        self._tick()

    def _round(self, cohorts: Cohorts, index: int) -> None:
        started = time.perf_counter()
        jobs = cohorts.sample(index)
        self.notify("on_round_start", jobs)
        before = self.weights.flat()
        update, signal_number, save = self._train(jobs)
        self._check_finite(jobs, update, index)
        mean_delta = update.delta.div_(update.total_weight or 1.0)
        if jobs:
            self.state.server.step(mean_delta)
        after = self.weights.flat()
        require(
            math.isfinite(after.sum()),
            f"The weights are not finite after round {index}, in window {self.state.window}. {LOWER_THE_RATES}",
        )
        record = {
            "window": self.state.window,
            "round": index,
            "cohort_size": len(jobs),
            "examples": sum(job.examples for job in jobs),
            "train_loss": float(ratio(update.loss_sums.sum(), update.counts.sum())),
            "train_count": int(update.counts.sum()),
            "update_norm": float(norm(mean_delta.split(1 << 20))),
            "largest_weight": max((job.weight / update.total_weight for job in jobs), default=math.nan),
            "seconds": time.perf_counter() - started,
        }
        self.state.rounds.append(record)
        self.notify("on_round_end", Round(self.state.window, index, jobs, before, after, record))
        if save or signal_number:
            self._save()
        if signal_number:
            raise stopped(signal_number, f"after round {index}, which is saved in {self.folder.path}")

    def _train(self, jobs: Sequence[DeviceJob]) -> tuple[CohortUpdate, int, bool]:
        """The whole cohort's update, and what all ranks agree to do next: stop on a signal, or save."""
        ranks, mine = self.ranks, self.my_positions(jobs)
        update = self.engine.train([jobs[i] for i in mine], self.state.anchor)
        due = time.monotonic() - self._saved_at >= self.config.checkpoint.every_seconds
        if ranks.size == 1:
            return update, self._stop.signal_number, due

        # One reduction carries it all: each job and each rank has its own slots behind the delta.
        slots = np.zeros((2, len(jobs) + ranks.size))
        slots[:, mine] = update.loss_sums, update.counts
        slots[:, len(jobs) + ranks.index] = self._stop.signal_number, due and ranks.is_rank_zero
        packed = ranks.sum(torch.cat([update.delta, torch.from_numpy(slots).to(update.delta).view(-1)]))
        slots = packed[-slots.size :].view(2, -1).double().cpu().numpy()
        (loss_sums, counts), (signals, votes) = np.split(slots, [len(jobs)], axis=1)
        whole = CohortUpdate(packed[: -slots.size], sum(job.weight for job in jobs), loss_sums, counts)
        return whole, int(signals.max()), bool(votes.any())

    def _check_finite(self, jobs: Sequence[DeviceJob], update: CohortUpdate, index: int) -> None:
        for position in np.flatnonzero(~np.isfinite(update.loss_sums)).tolist():
            raise CflError(
                f"The loss or its gradient is not finite in window {self.state.window}, round {index}, "
                f"on device {self.data.partition.device_ids[jobs[position].device]!r}. {LOWER_THE_RATES}"
            )

    def _evaluate(self) -> None:
        """Every window's held-out examples, future windows' too, at the current weights."""
        for losses in (self.state.losses, self.state.validation):
            sums, losses.counts = self.evaluate(losses.index.rows)
            require(
                np.isfinite(sums).all(),
                f"The test loss is not finite at checkpoint {len(losses.sums)}. {LOWER_THE_RATES}",
            )
            losses.sums.append(sums)

    def _end_window(self, window: int) -> None:
        state, train = self.state, self.data.partition.train
        state.origins.append(state.buffers.origins(train))
        state.window = window + 1
        if window == train.windows:
            return
        if self.engine.training.regularizer is not None:
            state.anchor = self.weights.flat()
        with seeded(rng.key(self.config.seed, "replay", window), self.ranks.device), evaluating(self.model):
            context = {"data": self.data, "model": self.model, "losses": self._row_losses}
            state.buffers = state.buffers.after(window, train, self.replay, self.config.seed, **context)

    def _row_losses(self, rows: np.ndarray) -> np.ndarray:
        return ratio(*self.engine.evaluate(np.asarray(rows, np.int64)))

    def _save(self) -> None:
        self._tick()
        if self.ranks.is_rank_zero:
            self._checkpoints.save(len(self.state.rounds), self.state.state_dict())
        self._saved_at = time.monotonic()

    def _tick(self) -> None:
        self.state.seconds += time.monotonic() - self._clock
        self._clock = time.monotonic()

    def restore(self) -> bool:
        """Continue from the latest checkpoint, if there is one."""
        saved = self._checkpoints.load()
        if saved is not None:
            self.state.load_state_dict(saved, self.ranks.device)
            log.info(f"Continuing after round {len(self.state.rounds)}.")
        require(
            self.ranks.broadcast(len(self.state.rounds)) == len(self.state.rounds),
            f"The ranks see different checkpoints in {self.folder.path}. Put --out_dir where all nodes can read it.",
        )
        return saved is not None

    def my_positions(self, jobs: Sequence[DeviceJob]) -> list[int]:
        """Which of a cohort's jobs this rank runs."""
        if self.ranks.size == 1:
            return list(range(len(jobs)))
        return share_out(jobs, self.engine.work(jobs), self.ranks.size)[self.ranks.index]

    def evaluate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's loss sum and count at the current weights. Every rank must call this together."""
        sums, counts = self.engine.evaluate(self.ranks.share(rows))
        return self.ranks.gather(sums, len(rows)), self.ranks.gather(counts, len(rows))

    def notify(self, hook: str, *arguments: Any) -> None:
        for callback in self.state.callbacks:
            getattr(callback, hook)(self, *arguments)
