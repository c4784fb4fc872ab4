"""The keys of warm-up, rounds and checkpoints."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from cfl.config.plugins import Plugin, Slot, slot_field
from cfl.errors import at_least, require

SERVER_OPTIMIZER = Slot(
    "federated.server_optimizer",
    "SGD",
    "torch.optim.Optimizer",
    {name: f"torch.optim.{name}" for name in ("SGD", "Adam", "AdamW", "Adagrad", "RMSprop")},
    {"SGD": "cfl.federated.settings.ServerSGDOptions"},
)
SAMPLER = Slot("federated.sampler", None, "cfl.federated.sampling.Sampler")
AGGREGATOR = Slot("federated.aggregator", None, "cfl.federated.aggregation.Aggregator")
SERVER_RULE = Slot("federated.server_rule", None, "cfl.federated.server.ServerRule")


@dataclass
class ServerSGDOptions:
    """torch.optim.SGD on the server. Its defaults here give plain FedAvg.

    Args:
        lr: The share of the cohort's mean delta that is applied.
        momentum: As in torch.
        dampening: As in torch.
        weight_decay: As in torch.
        nesterov: As in torch.
    """

    lr: float = 1.0
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False


@dataclass
class WarmupConfig:
    """Central training with AdamW before window 1, so that general learning does not swamp forgetting.

    Args:
        epochs: Passes over the text from before window 1; 0 turns warm-up off.
        lr: The peak rate. Null means 1.5e-3 up to width 128, and less for wider models.
        batch_size: Examples in each step.
        max_examples: Warm up on at most this many examples; null uses all.
        seed: Seeds the first weights and the warm-up; null uses the run's seed. Runs that agree on it
            share one cached warm-up.
    """

    epochs: float = 2.0
    lr: float | None = None
    batch_size: int = 64
    max_examples: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        at_least(0, "warmup", self, "epochs", "lr")
        at_least(1, "warmup", self, "batch_size", "max_examples")


@dataclass
class FederatedConfig:
    """Rounds, cohorts and local training.

    Args:
        rounds_per_window: Server updates in each window.
        cohort_size: Devices sampled for a round; all of them if fewer have data.
        local_epochs: Passes that a device makes over its examples in a round.
        client_batch_size: Examples in each local step.
        client_lr: The rate of the devices' plain SGD.
        client_clip_norm: Bounds the norm of each local gradient; null turns clipping off.
        max_examples_per_device: Caps a device's examples in a round, drawn after replay is mixed in.
        weighting: Weight each device by the examples it trained on, or all alike.
        include_idle_devices: Also sample devices that hold only a replay buffer.
        server_optimizer: A torch optimiser, fed minus the mean delta. SGD at rate 1 is plain FedAvg.
        sampler: The class path of a cfl.Sampler; null draws uniformly.
        aggregator: The class path of a cfl.Aggregator, in place of the mean by `weighting`.
        server_rule: The class path of a cfl.ServerRule, in place of server_optimizer.
        engine: auto picks fast wherever it applies, and reference elsewhere.
        schedule: static is the baseline in which each device holds all of its windows at once.
        memory_budget_mb: What the fast engine may use to train devices together; null finds a budget.
        eval_batch_size: Examples in each evaluation batch. Losses do not depend on it.
    """

    rounds_per_window: int = 5
    cohort_size: int = 50
    local_epochs: int = 1
    client_batch_size: int = 16
    client_lr: float = 0.1
    client_clip_norm: float | None = 1.0
    max_examples_per_device: int | None = None
    weighting: Literal["examples", "uniform"] = "examples"
    include_idle_devices: bool = False
    server_optimizer: Plugin = slot_field(SERVER_OPTIMIZER, lr=1.0)  # noqa: RUF009
    sampler: Plugin | None = slot_field(SAMPLER)  # noqa: RUF009
    aggregator: Plugin | None = slot_field(AGGREGATOR)  # noqa: RUF009
    server_rule: Plugin | None = slot_field(SERVER_RULE)  # noqa: RUF009
    engine: Literal["auto", "fast", "reference"] = "auto"
    schedule: Literal["continual", "static"] = "continual"
    memory_budget_mb: int | None = None
    eval_batch_size: int = 256

    def __post_init__(self) -> None:
        at_least(
            1, "federated", self, "rounds_per_window", "cohort_size", "local_epochs", "client_batch_size"
        )
        at_least(1, "federated", self, "max_examples_per_device", "memory_budget_mb", "eval_batch_size")
        at_least(0, "federated", self, "client_lr")
        require(
            self.client_clip_norm is None or self.client_clip_norm > 0,
            "--federated.client_clip_norm must be above 0. To turn clipping off, give null.",
        )


@dataclass
class CheckpointConfig:
    """When the run is saved. It is also saved on SIGTERM, SIGINT and SIGUSR1.

    Args:
        every_seconds: Save at the first round boundary after this long; 0 saves every round.
    """

    every_seconds: float = 60.0

    def __post_init__(self) -> None:
        at_least(0, "checkpoint", self, "every_seconds")


@dataclass
class PrivacyConfig:
    """User-level differential privacy."""

    clip_norm: float | None = None
