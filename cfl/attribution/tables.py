"""attribution.parquet and attribution_totals.parquet, as `fit`, `localize` and the callback write them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from cfl.attribution.integral import Shares
from cfl.errors import require
from cfl.runs.folder import RunFolder

_KEYS = ["probe", "trained_on"]
_BY_TENSOR = [*_KEYS, "parameter", "elements", "contribution", "units"]
_TOTALS = [*_KEYS, "true_change", "attributed", "residual", "standard_error", "full_change"]
_COSTS = ["steps", "gradients", "capped_steps"]


@dataclass(frozen=True)
class Record:
    """What became of one probe while one task or window was learned. NaN means not measured."""

    probe: int | str
    trained_on: int
    shares: Shares
    standard_error: float = math.nan
    full_change: float = math.nan
    """The change in loss on the whole test set that the probe was drawn from."""
    series: Sequence[Sequence[float]] = ()
    """The points of a `Series`."""


def tensor_table(records: Sequence[Record], shapes: Mapping[str, Sequence[int]]) -> pd.DataFrame:
    """One row per record and tensor. `units` counts its neurons or filters: its first dimension."""
    rows = [
        (record.probe, record.trained_on, name, math.prod(shape), share, shape[0] if len(shape) else 1)
        for record in records
        for (name, shape), share in zip(shapes.items(), record.shares.by_tensor.tolist(), strict=True)
    ]
    return pd.DataFrame(rows, columns=_BY_TENSOR)


def totals_table(records: Sequence[Record]) -> pd.DataFrame:
    """One row per record."""
    rows = [
        [getattr(record if hasattr(record, name) else record.shares, name) for name in _TOTALS + _COSTS]
        for record in records
    ]
    return pd.DataFrame(rows, columns=_TOTALS + _COSTS)


def element_shares(record: Record, shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
    """A copy of every parameter's share on the CPU, in its tensor's shape."""
    flat, sizes = record.shares.by_element, [math.prod(shape) for shape in shapes.values()]
    require(
        flat is not None or not record.shares.steps,
        "Only each tensor's share was kept. For neurons and single parameters, set per_element=True.",
    )
    parts = (torch.zeros(sum(sizes), dtype=torch.float64) if flat is None else flat.cpu()).split(sizes)
    return {
        name: part.reshape(shape).clone() for (name, shape), part in zip(shapes.items(), parts, strict=True)
    }


def unit_table(records: Sequence[Record], shapes: Mapping[str, Sequence[int]]) -> pd.DataFrame:
    """One row per record and neuron or filter."""
    rows = [
        (record.probe, record.trained_on, name, unit, share)
        for record in records
        for name, shares in element_shares(record, shapes).items()
        for unit, share in enumerate(torch.atleast_1d(shares).unsqueeze(-1).flatten(1).sum(1).tolist())
    ]
    return pd.DataFrame(rows, columns=[*_KEYS, "parameter", "unit", "contribution"])


def series_table(records: Sequence[Record], shapes: Mapping[str, Sequence[int]]) -> pd.DataFrame:
    """One row per record, kept step and tensor, with the totals up to that step."""
    rows = [
        (record.probe, record.trained_on, int(step), name, share, true_change)
        for record in records
        for step, true_change, *shares in record.series
        for name, share in zip(shapes, shares, strict=True)
    ]
    return pd.DataFrame(rows, columns=[*_KEYS, "step", "parameter", "contribution", "true_change"])


def write_attribution(folder: Path, records: Sequence[Record], shapes: Mapping[str, Sequence[int]]) -> None:
    """Write both tables. `shapes` gives each tensor's shape, in the order of the flat weights."""
    RunFolder(folder).write_table("attribution", tensor_table(records, shapes))
    RunFolder(folder).write_table("attribution_totals", totals_table(records))
