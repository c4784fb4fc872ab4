"""attribution.parquet and attribution_totals.parquet, as `fit`, `localize` and the callback write them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from cfl.attribution.integral import Shares
from cfl.files import atomic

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


def write_attribution(folder: Path, records: Sequence[Record], shapes: Mapping[str, Sequence[int]]) -> None:
    """Write both tables. `shapes` gives each tensor's shape, in the order of the flat weights."""
    write_table(folder / "attribution.parquet", tensor_table(records, shapes))
    write_table(folder / "attribution_totals.parquet", totals_table(records))


def write_table(target: Path, table: pd.DataFrame) -> None:
    """Replace `target` with `table` in one step."""
    with atomic(target) as path:
        table.to_parquet(path, index=False)
