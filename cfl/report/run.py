"""One finished run, and the tidy tables that can be read from its folder alone."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cfl.attribution.groups import group_of
from cfl.errors import require
from cfl.metrics.fgt import fgt_curves, ratio
from cfl.runs.folder import RunFolder

POOLED = "pooled"


class Run:
    """A view of a run folder. `summary` stands in for a summary.json that is not written yet."""

    def __init__(self, folder: RunFolder, name: str, summary: Mapping[str, Any] | None = None) -> None:
        self.folder, self.name = folder, name
        self.summary = folder.summary() if summary is None else summary
        self.record = folder.record()
        self.config = dict(folder.keys().values)
        self.command: str = self.record.get("command", "fit")

    def number(self, key: str) -> float:
        """A number of the summary; NaN where it is missing."""
        value = self.summary.get(key)
        return math.nan if value is None else float(value)

    def table(self, name: str, *columns: str) -> pd.DataFrame:
        """These columns of a table, which is empty if the run has none."""
        if not self.folder.has_table(name):
            return pd.DataFrame(columns=list(columns))
        table = self.folder.table(name)
        missing = [column for column in columns if column not in table]
        path = self.folder.path / f"{name}.parquet"
        require(not missing, f"{path} lacks the columns {missing}. Restore it, or repeat the run.")
        return table[list(columns)]

    @cached_property
    def losses(self) -> np.ndarray:
        """Mean losses as [checkpoint, window − 1], with the pooled loss as a last column."""
        table = self.table("losses", "checkpoint", "window", "loss_sum", "count")
        require(len(table), f"{self.folder.path} has no losses.parquet. Restore it, or repeat the run.")
        sums, counts = (
            table.pivot(index="checkpoint", columns="window", values=name).fillna(0).to_numpy(float)
            for name in ("loss_sum", "count")
        )
        return np.column_stack([ratio(sums, counts), ratio(sums.sum(1), counts.sum(1))])

    @property
    def windows(self) -> list[str]:
        """The names of the columns of `losses`."""
        return [*map(str, range(1, self.losses.shape[1])), POOLED]

    def curves(self) -> pd.DataFrame:
        """The loss and FgT of every window's test set at every checkpoint."""
        checkpoint, column = np.indices(self.losses.shape).reshape(2, -1)
        values = {"loss": self.losses.ravel(), "fgt": fgt_curves(self.losses).ravel()}
        return pd.DataFrame({"checkpoint": checkpoint, "window": np.array(self.windows)[column], **values})

    def by_window(self) -> pd.DataFrame:
        """The final FgT, with its test-sampling error, and the final loss."""
        unknown = [None] * (len(self.windows) - 1)
        errors = [*self.summary.get("fgt_error_by_window", unknown), self.summary.get("fgt_pooled_error")]
        best = [*self.summary.get("best_checkpoint_by_window", unknown), self.summary.get("best_checkpoint")]
        return pd.DataFrame(
            {
                "window": self.windows,
                "fgt": fgt_curves(self.losses)[-1],
                "fgt_error": np.array(errors, float),
                "best_checkpoint": pd.array(best, "Int64"),
                "final_loss": self.losses[-1],
            }
        )

    def layers_over_time(self) -> pd.DataFrame:
        """Each layer group's share of each probe's change in loss, while each window was learned."""
        table = self.table("attribution", "probe", "trained_on", "parameter", "contribution")
        groups = table.parameter.map({name: group_of(name) for name in table.parameter.unique()})
        by_group = table.assign(group=groups).groupby(["probe", "trained_on", "group"], sort=False)
        return by_group.contribution.sum().reset_index()

    def fgt_by_layer(self) -> pd.DataFrame:
        """Each window's probe FgT, split by layer group."""
        return self.table("attribution_fgt", "probe", "group", "contribution", "probe_fgt", "residual")


def in_depth_order(groups: Iterable[str]) -> list[str]:
    """Layer groups from input to output. Those of an unknown model keep their order."""

    def depth(group: str) -> tuple[int, int]:
        block = re.match(r"block (\d+) ", group)
        return (1, int(block[1])) if block else ({"embeddings": 0, "norms": 3, "head": 4}.get(group, 2), 0)

    return sorted(dict.fromkeys(groups), key=depth)
