"""A finished run, as data frames."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cfl.errors import require
from cfl.metrics.fgt import fgt_curves, ratio
from cfl.runs.folder import RunFolder

_BY_WINDOW = ("test_examples", "fgt", "fgt_error", "best_checkpoint", "final_loss")


class Run:
    """The results in one run folder. Reading them needs neither torch nor the run's data."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.path: Path = folder.path
        self.summary: dict[str, Any] = folder.summary()
        self.config: dict[str, Any] = folder.config()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def fgt(self) -> pd.DataFrame:
        """The closing table: FgT by window, with its standard error, best checkpoint and final loss."""
        names = [name for name in _BY_WINDOW if f"{name}_by_window" in self.summary]
        table = pd.DataFrame({name: self.summary[f"{name}_by_window"] for name in names}, dtype=float)
        table = table.astype(
            {name: "Int64" for name in ("test_examples", "best_checkpoint") if name in names}
        )
        return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="window"))

    @property
    def loss_matrix(self) -> pd.DataFrame:
        """Mean test loss, with a row for each checkpoint from 0 and a column for each window."""
        cells = self.table("losses").pivot(index="checkpoint", columns="window")
        sums, counts = cells["loss_sum"], cells["count"]
        return pd.DataFrame(ratio(sums.to_numpy(), counts.to_numpy()), sums.index, sums.columns)

    @property
    def fgt_curves(self) -> pd.DataFrame:
        """FgT at each checkpoint from 1: a column for each window, and `pooled`."""
        totals = self.table("losses").groupby("checkpoint")[["loss_sum", "count"]].sum()
        losses = self.loss_matrix.assign(pooled=totals["loss_sum"] / totals["count"])
        return pd.DataFrame(fgt_curves(np.asarray(losses)), losses.index, losses.columns).iloc[1:]

    def table(self, name: str) -> pd.DataFrame:
        """One of the folder's Parquet files, such as `rounds` or `attribution`."""
        names = ", ".join(sorted(path.stem for path in self.path.glob("*.parquet")))
        require(self._folder.has_table(name), f"{self.path} has no table {name!r}. It has: {names}.")
        return self._folder.table(name)


def load_run(path: str | os.PathLike[str]) -> Run:
    """Open a finished run folder."""
    return Run(RunFolder(path))
