"""One FedAvg round of a randomly initialised masked LM on synthetic devices. All of it is seeded."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers

from cfl.data.base import FederatedData, Partition, RowIndex
from cfl.data.tokens import TokenBatches, TokenTable
from cfl.engines.base import LocalTraining
from cfl.engines.jobs import DeviceJob, LocalStep
from cfl.runtime import rng
from cfl.runtime.modes import seeded
from cfl.tasks.masked_lm import MaskedLM

PAD, START, END, MASK, ORDINARY = 0, 1, 2, 3, 4
BATCH_SIZE, LR = 16, 0.01


class Text(TokenBatches, FederatedData):
    def __init__(self, table: TokenTable) -> None:
        rows = np.arange(len(table.identities))
        everything = RowIndex(rows, np.array([0, len(rows)]), 1)
        self.table, self.partition = table, Partition(["all"], everything, everything, everything, rows)

    def prepare(self, model: Any) -> None:
        """The table is already built."""


@dataclass(frozen=True)
class Workload:
    layers: int
    width: int
    heads: int
    devices: int
    vocab_size: int = 30_522
    kind: str = "bert"
    median_examples: int = 20
    replayed: int = 0
    """Examples added to every device."""
    epochs: int = 1
    dropout: float = 0.0
    clip_norm: float | None = None
    mu: float | None = None
    accelerator: str = "cpu"
    dtype: torch.dtype = torch.float32
    autocast: torch.dtype | None = None

    @cached_property
    def sizes(self) -> np.ndarray:
        """Examples on each device: log-normal with σ 1."""
        draws = rng.generator("examples").lognormal(np.log(self.median_examples), 1.0, self.devices)
        return np.maximum(1, np.rint(draws)).astype(np.int64) + self.replayed

    @cached_property
    def data(self) -> Text:
        """Tokens per example are log-normal with median 6.5 and σ 0.5, plus a start and an end piece."""
        rows = int(self.sizes.sum())
        lengths = np.maximum(1, np.rint(rng.generator("lengths").lognormal(np.log(6.5), 0.5, rows))) + 2
        offsets = np.concatenate([[0], np.cumsum(lengths.astype(np.int64))])
        tokens = rng.generator("tokens").integers(ORDINARY, self.vocab_size, offsets[-1], np.int32)
        tokens[offsets[:-1]], tokens[offsets[1:] - 1] = START, END
        identities, ordinary = rng.mix(np.arange(rows), 0), np.arange(ORDINARY, self.vocab_size)
        return Text(TokenTable(tokens, offsets, identities, self.vocab_size, MASK, PAD, ordinary, test_key=0))

    @cached_property
    def jobs(self) -> list[DeviceJob]:
        jobs = []
        for device, rows in enumerate(np.split(np.arange(self.sizes.sum()), np.cumsum(self.sizes)[:-1])):
            steps = [
                LocalStep(rows[start : start + BATCH_SIZE], rng.key("step", device, epoch, start))
                for epoch in range(self.epochs)
                for start in range(0, len(rows), BATCH_SIZE)
            ]
            jobs.append(DeviceJob(device, float(len(rows)), len(rows), steps))
        return jobs

    @property
    def warm_up_job(self) -> DeviceJob:
        """Two steps for every contender to take before it is timed."""
        steps = [step for job in self.jobs for step in job.steps][:2]
        examples = sum(len(step.rows) for step in steps)
        return DeviceJob(0, float(examples), examples, steps)

    @property
    def training(self) -> LocalTraining:
        return LocalTraining(LR, self.clip_norm, self.autocast)

    def module(self) -> MaskedLM:
        options: dict[str, Any] = {
            "hidden_size": self.width,
            "vocab_size": self.vocab_size,
            "pad_token_id": PAD,
        }
        options |= {"num_hidden_layers": self.layers, "num_attention_heads": self.heads}
        if self.kind == "distilbert":
            options |= {
                "hidden_dim": 4 * self.width,
                "dropout": self.dropout,
                "attention_dropout": self.dropout,
            }
        else:
            options |= {"intermediate_size": 4 * self.width, "hidden_dropout_prob": self.dropout}
            options |= {"attention_probs_dropout_prob": self.dropout}
        with seeded(0, torch.device("cpu")):
            config = transformers.AutoConfig.for_model(self.kind, **options)
            net = transformers.AutoModelForMaskedLM.from_config(config)
        return MaskedLM.wrap(net).to(self.accelerator, self.dtype)

    def needed_flops(self) -> int:
        """The products that no method can avoid, with the last layer computed only where it is read."""
        steps = [step for job in self.jobs for step in job.steps]
        tokens = sum(self.data.work(step.rows) for step in steps)
        masked = sum(int(self.data.targets(step.rows, step.key).sum()) for step in steps)
        square = self.width**2
        per_masked = 11 * square + self.vocab_size * self.width
        return 6 * (tokens * (12 * (self.layers - 1) + 2) * square + masked * per_masked)


MODELS = {"2-layer": Workload(2, 128, 2, devices=100), "base": Workload(12, 768, 12, devices=10)}
