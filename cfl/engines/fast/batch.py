"""One step of several devices, as packed tokens with no padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from cfl.data.base import ranges
from cfl.data.tokens import IGNORE, TokenTable
from cfl.engines.fast import dropout
from cfl.engines.fast.architecture import Architecture
from cfl.engines.fast.attention import Padding, length_buckets
from cfl.engines.fast.segments import Segments, send, starts_of


@dataclass(frozen=True)
class Positions:
    """A set of the batch's tokens, all of them or the masked ones, as the layers need to see it."""

    segments: Segments
    padding: Padding
    seeds: Tensor | None
    """For dropout, which is off without them."""


class Batch:
    """The d-th device has the examples `rows[d]`, masked under `keys[d]`. Without keys it is a test batch."""

    def __init__(
        self,
        table: TokenTable,
        model: Architecture,
        rows: Sequence[np.ndarray],
        keys: Sequence[int] | None,
        by_number: bool = False,
    ) -> None:
        device, sizes = model.words.weight.device, np.array([len(part) for part in rows])
        all_rows = np.concatenate(rows)
        row_keys = None if keys is None else np.repeat(np.array(keys, np.uint64), sizes)
        text = table.packed(all_rows, row_keys)
        lengths, places = text.lengths, ranges(np.zeros_like(text.lengths), text.lengths)
        masked = np.flatnonzero(text.labels != IGNORE)

        self.ids, self.targets = text.input_ids, text.targets()
        self.position_ids = places
        if model.position_pad is not None:
            counted = self.ids != model.position_pad
            running = np.cumsum(counted)
            before = np.repeat((running - counted)[starts_of(lengths)], lengths)
            self.position_ids = (running - before) * counted + model.position_pad
        self.masked_index, self.labels = send(masked, device), send(text.labels[masked], device)

        seeds = None
        if row_keys is not None:
            seeds = dropout.token_seeds(
                np.repeat(row_keys, lengths),
                np.repeat(all_rows if by_number else table.identities[all_rows], lengths),
                places,
                device,
            )
        buckets = length_buckets(lengths, model.words.embedding_dim, device)

        def positions(counts: np.ndarray, seeds: Tensor | None) -> Positions:
            segments = Segments(np.add.reduceat(counts, starts_of(sizes)), device)
            return Positions(segments, Padding(counts, buckets, model.heads, device), seeds)

        self.tokens = positions(lengths, seeds)
        self.masked = positions(self.targets, None if seeds is None else seeds[:, self.masked_index])
