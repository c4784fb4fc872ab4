"""A user's batches and loss function, as a probe for the Lightning callback."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils._pytree import tree_map_only

from cfl.attribution.probe import loss_and_gradient, observe, standard_error
from cfl.errors import CflError, require
from cfl.runtime.modes import seeded
from cfl.runtime.weights import Weights

Loss = Callable[[Any, Any], Tensor | tuple[Tensor, Tensor]]


class BatchProbe:
    """The mean loss over some batches. They are read once and kept, so augmentation and masks stay fixed."""

    def __init__(self, name: str, module: LightningModule, batches: Iterable[Any], loss: Loss | None) -> None:
        require(
            loss is not None or callable(getattr(type(module), "loss", None)),
            f"Say how to compute the loss of {name}, for example: "
            "loss=lambda module, batch: F.cross_entropy(module(batch[0]), batch[1], reduction='none').",
        )
        self.name, self.module, self.loss = name, module, loss
        with self._reading():
            self.batches = [_copy(batch) for batch in self._on_device(batches)]
        self.counts = self._example_losses()[1]
        self.count = float(self.counts.sum())

    def loss_and_gradient(self, weights: Weights, flat: Tensor) -> tuple[float, Tensor]:
        def terms() -> Iterator[Tensor]:
            for batch in self.batches:
                sums = self._sums_and_counts(batch)[0]
                require(
                    sums.requires_grad,
                    f"The loss of {self.name} has no gradient. Compute it from the module that `loss` is "
                    "given, without no_grad(), detach() or item().",
                )
                yield sums.sum() / self.count

        with self._reading():
            return loss_and_gradient(self.module, weights, flat.clone(), terms)  # a forward pass may edit it

    def measure(self, test_set: Iterable[Any] | None) -> dict[str, Any]:
        """The probe's losses by example, and its test set's mean loss, at the module's present weights."""
        sums, counts, by_example = self._example_losses()
        found = {"sums": sums if by_example else None, "counts": counts, "full": math.nan, "population": None}
        if test_set is not None:
            sums, counts, _ = self._example_losses(test_set)
            found |= {"full": float(sums.sum() / counts.sum()), "population": len(sums)}
        return found

    def _example_losses(self, batches: Iterable[Any] | None = None) -> tuple[Tensor, Tensor, bool]:
        """Loss sums and counts, of the probe or of other batches, and whether there is one per example."""
        source = self.batches if batches is None else self._on_device(batches)
        with self._reading(), torch.no_grad():
            copies = {name: tensor.clone() for name, tensor in self.module.named_parameters()}
            parts = observe(
                self.module, self.module.device, copies, lambda: list(map(self._sums_and_counts, source))
            )
        require(
            sum(float(counts.sum()) for _, counts in parts) > 0,
            f"{'The test set of ' if batches is not None else 'There is nothing to track: '}{self.name} is "
            "empty. Give a DataLoader or a list of batches with at least one example.",
        )
        sums, counts = (
            torch.cat([t.reshape(-1).cpu() for t in column]) for column in zip(*parts, strict=True)
        )
        return sums, counts, all(part.dim() for part, _ in parts)

    def _sums_and_counts(self, batch: Any) -> tuple[Tensor, Tensor]:
        batch = _copy(batch)  # a module may change its input in place
        module: Any = self.module
        output = module.loss(batch) if self.loss is None else self.loss(module, batch)
        if isinstance(output, tuple) and len(output) == 2 and isinstance(output[0], Tensor):
            return output[0].double(), torch.as_tensor(output[1]).expand(output[0].shape).double()
        if not isinstance(output, Tensor):
            raise CflError(
                f"The loss of {self.name} is a {type(output).__name__}. Return a tensor of each example's loss, "
                "the batch's mean loss, or a pair of each example's loss sum and count."
            )
        if output.dim() == 0:
            size = extract_batch_size(batch)
            return output.double() * size, torch.tensor(float(size), dtype=torch.float64)
        terms = output.double().unsqueeze(-1).flatten(1)
        return terms.sum(1), terms.new_full((len(terms),), terms.shape[1])

    def _on_device(self, batches: Iterable[Any]) -> Iterator[Any]:
        """The batches as the Trainer would hand them to the module."""
        trainer = self.module.trainer
        for batch in batches:
            batch = self.module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
            yield trainer.strategy.batch_to_device(batch)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """The same random numbers every time, from any library, and none of them training's."""
        with isolate_rng(include_cuda=False):
            random.seed(0)
            np.random.seed(0)
            with seeded(0, self.module.device):
                yield


def noise(start: Mapping[str, Any], end: Mapping[str, Any]) -> tuple[float, float]:
    """A probe's standard error and its test set's change in loss, between two results of `measure`."""
    error = math.nan
    if start["sums"] is not None:
        error = standard_error(start["sums"].cpu(), end["sums"].cpu(), end["counts"].cpu(), end["population"])
    return error, end["full"] - start["full"]


def as_probes(probes: Mapping[Any, Iterable[Any]] | Iterable[Any]) -> dict[Any, Iterable[Any]]:
    """Probes by name. A single one is called `old`."""
    named = dict(probes) if isinstance(probes, Mapping) else {"old": probes}
    require(named, "There is nothing to track. Give at least one probe, such as {'old': loader}.")
    for name, batches in named.items():
        require(isinstance(name, str | int), f"A probe's name must be text or a whole number, not {name!r}.")
        is_one_batch = isinstance(batches, tuple) and all(isinstance(part, Tensor) for part in batches)
        require(
            isinstance(batches, Iterable)
            and not isinstance(batches, Tensor | Mapping | str)
            and not is_one_batch,
            f"Probe {name!r} must be a DataLoader or a list of batches. For a single batch, give [batch].",
        )
    return {
        name: list(batches) if isinstance(batches, Iterator) else batches for name, batches in named.items()
    }


def _copy(batch: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), batch)
