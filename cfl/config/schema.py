"""The keys of `fit`. Importing this module loads no heavy library, so `--help` stays quick."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from cfl.config.plugins import Plugin, Slot
from cfl.errors import require
from cfl.models.sizes import scratch_size

DATA = Slot(
    "data",
    "TextData",
    "cfl.data.base.FederatedData",
    {"TextData": "cfl.data.text.TextData", "ImageData": "cfl.data.images.ImageData"},
    hint=" A file or table goes in --data.source.",
)
MODEL = Slot(
    "model",
    "MaskedLM",
    "lightning.pytorch.LightningModule",
    {"MaskedLM": "cfl.models.masked_lm.MaskedLM", "CNN": "cfl.models.cnn.CNN"},
    {"MaskedLM": "cfl.config.schema.MaskedLMOptions"},
    hint=" A hub name or folder goes in --model.name.",
)
REPLAY = Slot(
    "replay",
    "NoReplay",
    "cfl.continual.replay.ReplayStrategy",
    {
        name: f"cfl.continual.strategies.{name}"
        for name in ("NoReplay", "NaiveUniform", "ApproximateUniform", "FixedProportion", "Unbounded")
    },
    keeps_arguments=True,
)
REGULARIZER = Slot(
    "regularizer",
    None,
    "cfl.continual.regularizer.Regularizer",
    {"ModelRegularizer": "cfl.continual.regularizer.ModelRegularizer"},
)
SERVER_OPTIMIZER = Slot(
    "federated.server_optimizer",
    "SGD",
    "torch.optim.Optimizer",
    {name: f"torch.optim.{name}" for name in ("SGD", "Adam", "AdamW", "Adagrad", "RMSprop")},
    {"SGD": "cfl.config.schema.ServerSGDOptions"},
)
CALLBACKS = Slot("callbacks", None, "cfl.federated.callback.Callback")


def slot_field(slot: Slot, **arguments: Any) -> Any:
    """A dataclass field that holds the slot's choice."""
    default = None if slot.default is None else Plugin(slot, slot.default, arguments)
    return field(default_factory=lambda: default, metadata={"slot": slot})


def at_least(minimum: float, group: str, config: object, *names: str) -> None:
    """Refuse values that are below `minimum` or not finite. None passes."""
    for name in names:
        value = getattr(config, name)
        require(
            value is None or minimum <= value < math.inf,
            f"--{group}.{name} must be {minimum} or more, not {value}.",
        )


@dataclass
class MaskedLMOptions:
    """A Hugging Face masked LM.

    Args:
        name: A hub name, a folder, or scratch:SIZE (nano, micro, tiny, mini, small or base).
        dropout: Replaces every dropout rate of the model; null keeps its own.
    """

    name: str = "scratch:tiny"
    dropout: float | None = None

    def __post_init__(self) -> None:
        scratch_size(self.name)
        require(0 <= (self.dropout or 0) < 1, f"--model.dropout must be in [0, 1), not {self.dropout}.")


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
class AttributionConfig:
    """Split forgetting by layer and by device.

    Args:
        enabled: Split each window's change in loss by parameter.
        by_device: Also split it by device. This runs every cohort twice, and needs plain SGD on the server.
        rule: How each round's path is integrated.
        probe_size: Test examples of each window whose loss is tracked.
        tolerance: The adaptive rule refines a round whose relative residual is above this.
    """

    enabled: bool = False
    by_device: bool = False
    rule: Literal["left", "trapezoid", "adaptive"] = "adaptive"
    probe_size: int = 256
    tolerance: float = 0.001

    def __post_init__(self) -> None:
        at_least(1, "attribution", self, "probe_size")
        at_least(0, "attribution", self, "tolerance")


@dataclass
class FabricConfig:
    """Where the run computes.

    Args:
        accelerator: cpu, cuda, or auto.
        devices: Ranks on each node: a number, a list of GPU indices, or auto for every GPU.
        num_nodes: Nodes, under a launcher such as srun.
        precision: The precision of local training. Weights, deltas and evaluation stay at 32 bits or more.
    """

    accelerator: str = "auto"
    devices: int | list[int] | str = 1
    num_nodes: int = 1
    precision: Literal["32-true", "64-true", "bf16-mixed", "16-mixed", 32, 64] = "32-true"

    def __post_init__(self) -> None:
        at_least(1, "fabric", self, "num_nodes")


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
class WandbConfig:
    """Logging to Weights & Biases.

    Args:
        mode: auto is online with a login and offline without one.
        project: The W&B project.
        group: Groups runs; a sweep sets it to its name.
        entity: The W&B user or team; null uses the login's default.
    """

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str = "cfl"
    group: str | None = None
    entity: str | None = None


@dataclass
class FitConfig:
    """One continual federated run.

    Args:
        seed: Seeds the weights, cohorts, batches, training masks, dropout and replay.
        out_dir: The run folder; null names one under runs/ after the config.
        data: TextData, ImageData, or a class path.
        model: MaskedLM, CNN, or the class path of a LightningModule.
        replay: NoReplay, NaiveUniform, ApproximateUniform, FixedProportion, Unbounded, or a class path.
        regularizer: null, ModelRegularizer, or a class path.
        callbacks: A list of class paths.
    """

    seed: int = 0
    out_dir: str | None = None
    data: Plugin = slot_field(DATA)  # noqa: RUF009
    model: Plugin = slot_field(MODEL)  # noqa: RUF009
    warmup: WarmupConfig = field(default_factory=WarmupConfig)
    federated: FederatedConfig = field(default_factory=FederatedConfig)
    replay: Plugin = slot_field(REPLAY)  # noqa: RUF009
    regularizer: Plugin | None = slot_field(REGULARIZER)  # noqa: RUF009
    callbacks: list[Plugin] = field(default_factory=list, metadata={"slot": CALLBACKS, "many": True})
    attribution: AttributionConfig = field(default_factory=AttributionConfig)
    fabric: FabricConfig = field(default_factory=FabricConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)

    @property
    def warmup_seed(self) -> int:
        return self.seed if self.warmup.seed is None else self.warmup.seed
