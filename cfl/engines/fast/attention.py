"""Self-attention on packed tokens. Examples of similar length are padded together, for this step alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfl.engines.fast.segments import send, starts_of
from cfl.runtime import hardware

# What one more bucket costs in launches, and one more padded token in copies of its hidden state.
BUCKET_LAUNCHES = 60
PADDING_COPIES = 25


def length_buckets(lengths: np.ndarray, width: int, device: torch.device) -> list[np.ndarray]:
    """Examples by bucket. Shorter ones get their own wherever the padding saved pays for the launches."""
    worth = BUCKET_LAUNCHES * hardware.launch_flops(device) / (PADDING_COPIES * hardware.COPY_FLOPS * width)

    def split(examples: np.ndarray) -> list[np.ndarray]:
        saved = np.arange(1, len(examples) + 1) * (lengths[examples[-1]] - lengths[examples])
        cut = int(saved.argmax()) + 1
        return split(examples[:cut]) + split(examples[cut:]) if saved[cut - 1] > worth else [examples]

    return split(np.argsort(lengths, kind="stable"))


class Padding:
    """Moves rows between [token, head · size] and one [example · head, position, size] tensor per bucket.

    Padding repeats the example's own last row, so that an example that is not finite cannot touch another.
    """

    def __init__(
        self, counts: np.ndarray, buckets: list[np.ndarray], heads: int, device: torch.device
    ) -> None:
        starts, sources, reals = starts_of(counts), [], []
        self.heads, self.shapes = (
            heads,
            [(len(bucket) * heads, int(counts[bucket].max())) for bucket in buckets],
        )
        for bucket, (_, longest) in zip(buckets, self.shapes, strict=True):
            place, sizes = np.arange(longest), counts[bucket, None, None]
            tokens = starts[bucket, None, None] + np.minimum(place, sizes - 1)
            sources.append((tokens * heads + np.arange(heads)[:, None]).ravel())
            reals.append(np.repeat(place < sizes, heads, axis=1).ravel())
        source, real = np.concatenate(sources), np.concatenate(reals)
        slots = np.empty(counts.sum() * heads, np.int64)
        slots[source[real]] = np.flatnonzero(real)
        self.source, self.slots, self.real = send(source, device), send(slots, device), send(real, device)

    def split(self, slots: Tensor) -> list[Tensor]:
        parts = slots.split([math.prod(shape) for shape in self.shapes])
        return [part.view(*shape, -1) for part, shape in zip(parts, self.shapes, strict=True)]

    def pad(self, x: Tensor) -> list[Tensor]:
        return self.split(_Move.apply(x.view(len(x) * self.heads, -1), self.source, self.slots, None))

    def unpad(self, parts: list[Tensor]) -> Tensor:
        padded = torch.cat([part.flatten(0, 1) for part in parts])
        return _Move.apply(padded, self.slots, self.source, self.real).view(-1, self.heads * padded.shape[1])


class _Move(torch.autograd.Function):
    """A gather whose gradient is a gather too, since padded slots carry none."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Tensor, back: Tensor, real: Tensor | None) -> Tensor:
        ctx.back, ctx.real = back, real
        return x.index_select(0, there)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        g = g.index_select(0, ctx.back)
        return g if ctx.real is None else g.mul_(ctx.real[:, None]), None, None, None


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Padding,
    keys: Padding,
    dropout: Callable[[Tensor, int], Tensor] | None,
) -> Tensor:
    """Attention for each row of `query`. `dropout` gives masks of a width for (query · head) numbers."""
    scale, wide = (query.shape[1] // keys.heads) ** -0.5, torch.promote_types(query.dtype, torch.float32)
    biases = keys.split(keys.real.to(wide).log())
    buckets = zip(
        queries.pad(query), keys.pad(key), keys.pad(value), biases, queries.split(queries.source), strict=True
    )
    outputs = []
    for q, k, v, bias, source in buckets:
        weights = torch.add(bias.mT, torch.bmm(q, k.mT), alpha=scale).softmax(-1)
        if dropout is not None:
            weights = weights * dropout(source.view(-1), k.shape[1]).view(weights.shape)
        outputs.append(torch.bmm(weights.to(v.dtype), v))
    return queries.unpad(outputs)
