"""A rough estimate of a run's time, memory and disk, from its shapes and this CPU's matrix-multiply rate.

The constants were fitted to single steps of the fast engine in float32 on one thread. docs/inspect.md has the check.
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cfl.commands.inspect.replay import Load
from cfl.commands.keys import FitConfig
from cfl.data.sizes import scratch_size
from cfl.runtime.hardware import MB, cpu_budget

START_SECONDS = 10.0
LIBRARY_BYTES = 600 * MB
# Work other than large matrix products, as the FLOPs that such a product does in the same time.
PRODUCT_SLOWDOWN = 1.3
PER_ACTIVATION = 2_500
PER_LOGIT = 100
PER_LAYER_CALL = 1.5e8
PER_SERVER_PARAMETER = 200
PER_CLIENT_PARAMETER = 30
GRADIENTS_PER_ROUND = 2.0
"""For each probe, under the adaptive rule."""
LOCAL_SLOWDOWN = 1.6
"""Local training against one large batch: each device has its own weights and gradient norm."""


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    inner: int
    vocabulary: int

    @classmethod
    def of(cls, name: str, vocabulary: int) -> Shape | None:
        if size := scratch_size(name):
            return cls(size.layers, size.width, 4 * size.width, vocabulary)
        from transformers import AutoConfig

        try:
            config = AutoConfig.from_pretrained(name)
            inner = getattr(config, "intermediate_size", 4 * config.hidden_size)
            return cls(config.num_hidden_layers, config.hidden_size, inner, vocabulary)
        except (OSError, ValueError, AttributeError):
            return None

    @property
    def block(self) -> int:
        return self.width * (4 * self.width + 2 * self.inner)

    @property
    def parameters(self) -> int:
        return self.layers * self.block + self.width * (self.vocabulary + self.width)

    def example(self, lengths: np.ndarray, masked: float) -> float:
        """The work of one forward and backward pass over an average example.

        The last layer, past its keys and values, and the head run at masked positions only.
        """
        tokens = lengths.mean()
        positions = tokens * (self.layers - 1) + masked
        products = positions * self.block + (tokens * 2 + masked) * self.width**2
        products += masked * self.vocabulary * self.width + 2 * self.layers * self.width * (lengths**2).mean()
        pointwise = (
            PER_ACTIVATION * (positions + tokens / 2) * self.width + PER_LOGIT * masked * self.vocabulary
        )
        return float(6 * PRODUCT_SLOWDOWN * products + pointwise)


def estimate(config: FitConfig, data: Any, model_name: str | None, load: Load) -> tuple[pd.DataFrame, str]:
    """The estimate by resource and part, and a sentence on what it assumes."""
    columns = ["resource", "part", "amount"]
    shape = Shape.of(model_name, data.vocab_size) if model_name else None
    if shape is None:
        return pd.DataFrame(
            columns=columns
        ), "There is no estimate of cost: it needs text and a stock MaskedLM."
    rate = matmul_rate()
    seconds = {"start": START_SECONDS} | {
        k: work / rate for k, work in _work(config, data, shape, load).items()
    }
    resources = {
        "seconds": seconds,
        "memory_bytes": _memory(config, data, shape),
        "disk_bytes": _disk(config, data, shape),
    }
    records = [
        (name, part, float(amount)) for name, parts in resources.items() for part, amount in parts.items()
    ]
    note = (
        f"The estimate is for the fast engine in one process on this CPU ({rate / 1e9:,.0f} GFLOP/s), with no "
        "cached warm-up. It can be off by a factor of 2, and says nothing of a GPU's speed."
    )
    return pd.DataFrame(records, columns=columns), note


def matmul_rate(size: int = 768) -> float:
    """FLOPs a second, at best, in a float32 product."""
    matrix, best = np.ones((size, size), np.float32), math.inf
    for _ in range(12):
        started = time.perf_counter()
        matrix @ matrix
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


def _work(config: FitConfig, data: Any, shape: Shape, load: Load) -> dict[str, float]:
    settings, partition = config.federated, data.partition
    sample = partition.train.rows[:: max(1, len(partition.train) // 5_000)]
    example = shape.example(data.table.lengths(sample), data.targets(sample, 0).mean())
    call = PER_LAYER_CALL * (shape.layers + 1)
    server = PER_SERVER_PARAMETER * shape.parameters

    warmed = config.warmup.epochs * min(len(partition.warmup), config.warmup.max_examples or math.inf)
    steps = -(-load.examples // settings.client_batch_size) * settings.local_epochs
    one_round_each = (
        LOCAL_SLOWDOWN * example * settings.local_epochs * (load.examples.sum(0) @ load.chance)
        + PER_CLIENT_PARAMETER * shape.parameters * ((steps * (steps > 1)).sum(0) @ load.chance)
        + call * steps.max(0).clip(max=8).sum()
        + server * partition.windows
    )
    rounds = one_round_each * settings.rounds_per_window
    held_out = (len(partition.test) + len(partition.validation)) * (partition.windows + 1)

    attribution = 0.0
    if config.attribution.active:
        probes = partition.test.counts().sum(0).clip(max=config.attribution.probe_size)
        gradient = probes.sum() * example + np.count_nonzero(probes) * (call + server)
        watched = (partition.windows - 1) * settings.rounds_per_window
        attribution = (
            watched * gradient * (GRADIENTS_PER_ROUND if config.attribution.rule == "adaptive" else 1)
        )
        attribution += rounds * config.attribution.by_device
    return {
        "warm-up": warmed * example + warmed / config.warmup.batch_size * (call + server),
        "rounds": rounds,
        "evaluation": held_out * example / 3,
        "attribution": attribution,
    }


def _server_copies(config: FitConfig) -> int:
    """Copies of the weights that last from round to round: themselves, the optimiser's, and the anchor."""
    optimizer = config.federated.server_optimizer
    moments = bool(optimizer.arguments.get("momentum")) if optimizer.class_path == "SGD" else 2
    return 1 + moments + (config.regularizer is not None)


def _memory(config: FitConfig, data: Any, shape: Shape) -> dict[str, float]:
    weights, probes = 4 * shape.parameters, 0
    if config.attribution.active:
        probes = data.partition.windows * (1 + config.attribution.by_device) + 4
    budget = config.federated.memory_budget_mb
    held_out = len(data.partition.test) + len(data.partition.validation)
    return {
        "libraries": LIBRARY_BYTES,
        "weights": weights * (max(_server_copies(config) + 4, 6 * bool(config.warmup.epochs)) + probes),
        "batches": cpu_budget(weights) if budget is None else budget * MB,
        "data": _folder_bytes(data.cache_folders[-1]) + 8 * held_out * (data.partition.windows + 1),
    }


def _disk(config: FitConfig, data: Any, shape: Shape) -> dict[str, float]:
    weights = 4 * shape.parameters
    exported = weights + 4 * shape.width * (data.tokenizer_size - shape.vocabulary)
    return {
        "data cache": sum(map(_folder_bytes, data.cache_folders)),
        "warm-up cache": weights * bool(config.warmup.epochs),
        "run folder": exported,
        "checkpoints": 2 * weights * _server_copies(config),
    }


def _folder_bytes(folder: Any) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())
