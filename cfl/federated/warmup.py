"""Central training before window 1. Without it, general learning swamps forgetting."""

from __future__ import annotations

import copy
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from cfl import __version__
from cfl.data.base import FederatedData
from cfl.engines.base import Engine, LocalTraining
from cfl.engines.select import select_engine
from cfl.errors import require
from cfl.federated.settings import WarmupConfig
from cfl.runs.checkpoint import DamagedCheckpoint, checksum, load_state, save_state
from cfl.runtime import files, rng
from cfl.runtime.ranks import Ranks
from cfl.runtime.signals import StopRequest, stopped
from cfl.runtime.weights import Weights
from cfl.tasks import halving
from cfl.tasks.base import Task
from cfl.tasks.transformer import Transformer

log = logging.getLogger(__name__)

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class WarmupCheckpoint:
    """A warm-up's progress, in the run's folder. It is no result of the run, so the config may still change."""

    path: Path
    identity: str
    """The run's. A file that another config left is ignored."""
    stop: StopRequest
    every_seconds: float

    def load(self) -> dict[str, Any]:
        with suppress(DamagedCheckpoint):
            if (saved := load_state(self.path))["identity"] == self.identity:
                return saved
        return {}

    def save(self, **state: Any) -> None:
        save_state(self.path, {"identity": self.identity, **state})


class Warmup:
    """AdamW, with gradients clipped to norm 1 and a rate that rises for a tenth of the steps, then falls."""

    def __init__(
        self, task: Task, data: FederatedData, config: WarmupConfig, seed: int, ranks: Ranks
    ) -> None:
        self.task, self.data, self.config, self.seed, self.ranks = task, data, config, seed, ranks
        self.rows = data.partition.warmup
        if config.max_examples is not None:
            self.rows = rng.generator(seed, "warm-up rows").permutation(self.rows)[: config.max_examples]
        parameters, weights = dict(task.network().named_parameters()), Weights(task.network())
        self.trained = {name: parameters[name] for name in task.warmup_parameters()}
        self.tensors = self.trained | weights.buffers
        self.moves_frozen_tensors = not self.tensors.keys() <= weights.tensors.keys()
        """If so, a round's checkpoint lacks them, and a run that continues needs `run` first."""

    def run(self, checkpoint: WarmupCheckpoint) -> None:
        """Move the task's tensors from their first values to the warmed-up ones, on every rank."""
        if not self.config.epochs * len(self.rows):
            return
        ranks, saved = self.ranks, checkpoint.load() if self.ranks.is_rank_zero else {}
        # The cache could not tell when a user's class has been edited.
        task = self.task
        stock = (
            task if isinstance(task, Transformer) and type(task).__module__.startswith("cfl.tasks.") else None
        )
        if ranks.broadcast("done" in saved):
            warmed = saved.get("done")
        else:
            warmed = self._train(checkpoint) if stock is None else self._from_cache(stock, checkpoint)
            if ranks.is_rank_zero and (self.moves_frozen_tensors or stock is None):
                checkpoint.save(done=warmed)
            elif ranks.is_rank_zero:
                files.remove(checkpoint.path)
        with torch.no_grad():
            for name, tensor in self.tensors.items():
                mine = warmed[name] if warmed and ranks.is_rank_zero else tensor
                tensor.copy_(ranks.broadcast(mine.to(tensor).contiguous()))

    def _from_cache(self, task: Transformer, checkpoint: WarmupCheckpoint) -> Tensors | None:
        """The first rank gets the tensors. One rank holds the entry's lock as it trains, so other runs wait for it."""
        ranks = self.ranks
        start = [
            checksum(dict(task.named_parameters())),
            task.net.config.to_json_string(),
            list(self.trained),
        ]
        options = [
            task.kind,
            task.options.lora_alpha,
            task.options.base_dtype,
            asdict(self.config),
            self.seed,
        ]
        identity = [__version__, self.data.warmup_fingerprint, *start, *options]

        def entry(train: Callable[[], Tensors]) -> Tensors:
            name = "tensors.safetensors"
            folder = files.cached("warmup", identity, lambda folder: save_state(folder / name, train()))
            return load_state(folder / name)

        if ranks.size == 1:
            return entry(lambda: self._train(checkpoint))
        found = None
        with suppress(_NotCached):  # every rank waits here for another run's lock, and none in a collective
            found = entry(_not_cached)
        if ranks.broadcast(found is not None):
            return found
        trained = self._train(checkpoint)
        return entry(lambda: trained) if ranks.is_rank_zero else None

    def _train(self, checkpoint: WarmupCheckpoint) -> Tensors:
        config, ranks, engine = self.config, self.ranks, self._engine()
        weights, peak = engine.weights, self.task.default_rate() if config.lr is None else config.lr
        optimizer = torch.optim.AdamW(weights.parameters.values(), peak, fused=True)
        passes = range(math.ceil(config.epochs))
        order = np.concatenate(
            [rng.generator(self.seed, "warm-up", each).permutation(self.rows) for each in passes]
        )
        order = order[: math.ceil(config.epochs * len(self.rows))]
        steps, shared = math.ceil(len(order) / config.batch_size), self._can_share(engine, order)

        log.info(f"Warming up on {len(self.rows):,} examples from before window 1: {steps:,} steps.")
        saved = checkpoint.load()
        first = ranks.broadcast(saved.get("step", 0))
        if first:
            require(
                saved.get("step") == first,
                f"Not every rank can read {checkpoint.path}. Choose another --out_dir.",
            )
            weights.load(saved["weights"].to(weights.device))
            optimizer.load_state_dict(saved["optimizer"])
            log.info(f"Continuing after warm-up step {first:,}.")
        hidden, saved_at, stop = None if ranks.is_rank_zero else True, time.monotonic(), checkpoint.stop
        stop.deferring = True
        for step in tqdm(
            range(first, steps), "warm-up", steps, False, disable=hidden, unit="step", initial=first
        ):
            batch = order[step * config.batch_size : (step + 1) * config.batch_size]
            gradient = self._gradient(engine, batch, rng.key(self.seed, "warm-up step", step), shared)
            norm = float(gradient.norm())
            require(
                math.isfinite(norm), f"The loss is not finite at warm-up step {step + 1}. Lower --warmup.lr."
            )
            views = weights.views(gradient.div_(max(norm, 1.0)))
            for name, parameter in weights.parameters.items():
                parameter.grad = views[name]
            optimizer.param_groups[0]["lr"] = peak * min(
                10 * (step + 1) / steps, 1.0, (1 - step / steps) / 0.9
            )
            optimizer.step()
            optimizer.zero_grad()

            signal = int(ranks.gather(np.array([stop.signal_number]), ranks.size).max())
            if ranks.is_rank_zero and (signal or time.monotonic() - saved_at >= checkpoint.every_seconds):
                checkpoint.save(step=step + 1, weights=weights.flat(), optimizer=optimizer.state_dict())
                saved_at = time.monotonic()
            if signal:
                raise stopped(
                    signal, f"after warm-up step {step + 1:,}, which is saved in {checkpoint.path.parent}"
                )
        stop.deferring = False
        return {name: tensor.detach() for name, tensor in weights.tensors.items()}

    def _engine(self) -> Engine:
        """On a copy of the task in which warm-up's parameters train. The others are shared."""
        frozen = {
            id(each): each
            for name, each in self.task.network().named_parameters()
            if name not in self.trained
        }
        frozen = {key: each for key, each in frozen.items() if not each.requires_grad}
        task, dtype = copy.deepcopy(self.task, frozen), Weights(self.task.network()).zeros().dtype
        for name, parameter in task.network().named_parameters():
            if name in self.trained:
                halving.widen(task.network().get_submodule(name.rpartition(".")[0]), dtype)
            parameter.requires_grad_(name in self.trained)
        return select_engine(
            "auto", task, self.data, LocalTraining(0.0), eval_batch_size=256, memory_budget_mb=None
        )[0]

    def _gradient(self, engine: Engine, rows: np.ndarray, key: int, shared: bool) -> Tensor:
        """Of the batch's mean loss. Unless it is `shared` between the ranks, the first one takes all of it."""
        ranks = self.ranks
        if ranks.size == 1:
            return engine.gradient(rows, key, training=True)[1]
        total, count = _summed(
            engine, ranks.share(rows) if shared else rows[: len(rows) * ranks.is_rank_zero], key
        )
        return ranks.sum(total).div_(max(int(ranks.sum_array(np.array([count]))[0]), 1))

    def _can_share(self, engine: Engine, order: np.ndarray) -> bool:
        """Whether a batch's gradient is the sum of its parts'. If not, the result would depend on the ranks."""
        rows, key = order[:4], rng.key(self.seed, "warm-up check")
        if self.ranks.size == 1:
            return False
        adds_up = not engine.weights.buffers
        if adds_up:
            whole, first, second = (_summed(engine, part, key)[0] for part in (rows, rows[::2], rows[1::2]))
            adds_up = bool((first + second - whole).norm() <= 1e-3 * whole.norm())
        if not (adds_up := self.ranks.broadcast(adds_up)):
            log.info(
                "Warm-up runs on one rank, since this model's dropout or statistics depend on the whole batch."
            )
        return adds_up


def _summed(engine: Engine, rows: np.ndarray, key: int) -> tuple[Tensor, int]:
    """The gradient of the rows' loss sum, and the number of its terms."""
    if not len(rows):
        return engine.weights.zeros(), 0
    found, gradient = engine.gradient(rows, key, training=True)
    count = int(found.counts.sum())
    return gradient.mul_(count), count


class _NotCached(Exception):
    pass


def _not_cached() -> Tensors:
    raise _NotCached
