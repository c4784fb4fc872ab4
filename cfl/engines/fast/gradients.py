"""One parameter's gradient on every device of a step, in the form that is cheapest to use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cfl.data.base import ranges
from cfl.engines.fast.segments import Segments, bag_sums, send, starts_of


class Gradient(ABC):
    """g_d for each device d. `rates` and all results have one entry per device."""

    @abstractmethod
    def square_norms(self) -> Tensor:
        """‖g_d‖²."""

    @abstractmethod
    def dots(self, other: Tensor) -> Tensor:
        """⟨g_d, other⟩, where `other` has the parameter's shape, or one such value per device."""

    @abstractmethod
    def add_to_each(self, copied: Tensor, rates: Tensor) -> None:
        """copied[d] += rate_d · g_d."""

    @abstractmethod
    def add_to_sum(self, total: Tensor, rates: Tensor) -> None:
        """total += Σ rate_d · g_d."""


class Dense(Gradient):
    """Written out, as [device, ...]: vectors, and matrices that are small beside their factors."""

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def square_norms(self) -> Tensor:
        squares = torch.linalg.vector_norm(self.values, dim=-1).square_()
        return squares if squares.dim() == 1 else squares.sum(1)

    def dots(self, other: Tensor) -> Tensor:
        return (self.values * other).flatten(1).sum(1)

    def add_to_each(self, copied: Tensor, rates: Tensor) -> None:
        copied.addcmul_(self.values, rates.view(-1, *[1] * (copied.dim() - 1)))

    def add_to_sum(self, total: Tensor, rates: Tensor) -> None:
        total.view(-1).addmv_(self.values.flatten(1).T, rates)

    def rows_at(self, owners: np.ndarray, ids: np.ndarray) -> Tensor:
        device = self.values.device
        return self.values[send(owners, device), send(ids, device)]


class Factored(Gradient):
    """A matrix's gradient G_dᵀ X_d, kept as the layer's output gradients G and inputs X."""

    def __init__(self, g: Tensor, x: Tensor, segments: Segments) -> None:
        self.g, self.x, self.segments = g, x, segments

    def for_norms(self) -> Factored | Dense:
        """The form in which taking the norm and then updating costs less."""
        (rows, outputs), inputs, devices = self.g.shape, self.x.shape[1], len(self.segments)
        if rows * (inputs + outputs) < devices * inputs * outputs / 2:
            return self
        return Dense(
            self.segments.add_outer(self.x.new_empty(devices, outputs, inputs), self.g, self.x, beta=0)
        )

    def square_norms(self) -> Tensor:
        return self.segments.outer_square_norms(self.g, self.x)

    def dots(self, other: Tensor) -> Tensor:
        back = self.g @ other if other.dim() == 2 else self.segments.product(self.g, other)
        return self.segments.sum(back.mul_(self.x)).sum(1)

    def add_to_each(self, copied: Tensor, rates: Tensor) -> None:
        self.segments.add_outer(copied, *self._scaled(rates))

    def add_to_sum(self, total: Tensor, rates: Tensor) -> None:
        g, x = self._scaled(rates)
        total.addmm_(g.T, x)

    def rows_at(self, owners: np.ndarray, ids: np.ndarray) -> Tensor:
        """Row `ids[i]` of the gradient of device `owners[i]`."""
        device, sizes = self.x.device, self.segments.sizes[owners]
        rows = ranges(self.segments.starts[owners], sizes)
        index = send(rows, device)
        weights = self.g[index, send(np.repeat(ids, sizes), device)]
        return bag_sums(self.x, index, send(starts_of(sizes), device), weights)

    def _scaled(self, rates: Tensor) -> tuple[Tensor, Tensor]:
        by_row = self.segments.spread(rates)[:, None]
        return (self.g * by_row, self.x) if self.g.shape[1] < self.x.shape[1] else (self.g, self.x * by_row)


class Rows(Gradient):
    """An embedding table's gradient: one row for each distinct id that each device looked up."""

    def __init__(self, g: Tensor, ids: np.ndarray, segments: Segments, padding_id: int | None) -> None:
        size = int(ids.max()) + 1
        pairs, order, starts = _runs(segments.owners * size + ids, g.device)
        self.owners, self.ids = np.divmod(pairs, size)
        self.segments = Segments(np.bincount(self.owners), g.device)
        self.rows = bag_sums(g, order, starts)
        if padding_id is not None and padding_id in self.ids:
            self.rows[send(self.ids == padding_id, g.device)] = 0

    @cached_property
    def where(self) -> tuple[Tensor, Tensor]:
        return self.segments.owner, send(self.ids, self.rows.device)

    def square_norms(self) -> Tensor:
        return self.dots_with_rows(self.rows)

    def dots(self, other: Tensor) -> Tensor:
        return self.dots_with_rows(other[self.where[1]] if other.dim() == 2 else other[self.where])

    def dots_with_rows(self, rows: Tensor) -> Tensor:
        return self.segments.sum(self.rows * rows).sum(1)

    def add_to_each(self, copied: Tensor, rates: Tensor) -> None:
        copied[self.where] = copied[self.where].addcmul_(self.rows, self.segments.spread(rates)[:, None])

    def add_to_sum(self, total: Tensor, rates: Tensor) -> None:
        ids, order, starts = _runs(self.ids, total.device)
        sums = bag_sums(self.rows, order, starts, self.segments.spread(rates)[order])
        total.index_add_(0, send(ids, total.device), sums)  # the ids are distinct, so the order is fixed


class Tied(Gradient):
    """The word embeddings' gradient when the decoder shares them: the sum of both uses."""

    def __init__(self, decoder: Factored | Dense, lookups: Rows) -> None:
        self.decoder, self.lookups = decoder, lookups

    def square_norms(self) -> Tensor:
        lookups = self.lookups
        overlap = self.decoder.rows_at(lookups.owners, lookups.ids)
        return self.decoder.square_norms() + lookups.dots_with_rows(lookups.rows.add(overlap, alpha=2))

    def dots(self, other: Tensor) -> Tensor:
        return self.decoder.dots(other) + self.lookups.dots(other)

    def add_to_each(self, copied: Tensor, rates: Tensor) -> None:
        self.decoder.add_to_each(copied, rates)
        self.lookups.add_to_each(copied, rates)

    def add_to_sum(self, total: Tensor, rates: Tensor) -> None:
        self.decoder.add_to_sum(total, rates)
        self.lookups.add_to_sum(total, rates)


def _runs(keys: np.ndarray, device: torch.device) -> tuple[np.ndarray, Tensor, Tensor]:
    """The distinct keys, the order that sorts `keys`, and where each distinct key starts in that order."""
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    return keys[order[starts]], send(order, device), send(starts, device)
