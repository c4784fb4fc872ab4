"""Central training before window 1. Without it, general learning swamps forgetting."""

from __future__ import annotations

import copy
import logging
import math
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from cfl import __version__
from cfl.data.base import FederatedData
from cfl.engines.base import LocalTraining
from cfl.engines.select import select_engine
from cfl.errors import require
from cfl.federated.settings import WarmupConfig
from cfl.runs.checkpoint import DamagedCheckpoint, checksum, load_state, save_state
from cfl.runtime import files, rng
from cfl.runtime.weights import Weights
from cfl.tasks.base import Task
from cfl.tasks.masked_lm import MaskedLM, default_rate

log = logging.getLogger(__name__)


def warm_up(module: Task, data: FederatedData, config: WarmupConfig, seed: int, show: bool) -> Tensor:
    """The module's flat weights after warm-up. The module itself is not changed."""
    rows, initial = data.partition.warmup, Weights(module.network()).flat()
    if config.max_examples is not None:
        rows = rng.generator(seed, "warm-up rows").permutation(rows)[: config.max_examples]
    if not config.epochs * len(rows):
        return initial
    if type(module) is not MaskedLM:  # the cache could not tell when a user's class has been edited
        return _train(module, data, rows, config, seed, show)

    def build(folder: Path) -> None:
        save_state(folder / "weights.safetensors", _train(module, data, rows, config, seed, show))

    architecture = module.net.config.to_json_string()
    settings = asdict(config) | {"seed": seed}
    identity = [__version__, data.warmup_fingerprint, checksum({"": initial}), architecture, settings]
    folder = files.cached("warmup", identity, build)
    try:
        return load_state(folder / "weights.safetensors").to(initial.device)
    except DamagedCheckpoint as error:
        raise DamagedCheckpoint(f"{error} Delete {folder} and run again.") from error


def _train(
    module: Task, data: FederatedData, rows: np.ndarray, config: WarmupConfig, seed: int, show: bool
) -> Tensor:
    """AdamW, with gradients clipped to norm 1 and a rate that rises for a tenth of the steps, then falls."""
    engine, _ = select_engine(
        "auto", copy.deepcopy(module), data, LocalTraining(0.0), eval_batch_size=256, memory_budget_mb=None
    )
    parameters = engine.weights.parameters
    peak = default_rate(module) if config.lr is None else config.lr
    optimizer = torch.optim.AdamW(parameters.values(), peak, fused=True)
    epochs = [
        rng.generator(seed, "warm-up", epoch).permutation(rows) for epoch in range(math.ceil(config.epochs))
    ]
    order = np.concatenate(epochs)[: math.ceil(config.epochs * len(rows))]
    steps = math.ceil(len(order) / config.batch_size)

    log.info(f"Warming up on {len(rows):,} examples from before window 1: {steps:,} steps.")
    for step in tqdm(range(steps), "warm-up", leave=False, disable=None if show else True, unit="step"):
        batch = order[step * config.batch_size : (step + 1) * config.batch_size]
        _, gradient = engine.gradient(batch, rng.key(seed, "warm-up step", step), training=True)
        norm = float(gradient.norm())
        require(math.isfinite(norm), f"The loss is not finite at warm-up step {step + 1}. Lower --warmup.lr.")
        views = engine.weights.views(gradient.div_(max(norm, 1.0)))
        for name, parameter in parameters.items():
            parameter.grad = views[name]
        optimizer.param_groups[0]["lr"] = peak * min(10 * (step + 1) / steps, 1.0, (1 - step / steps) / 0.9)
        optimizer.step()
    return engine.weights.flat()
