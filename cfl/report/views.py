"""The tidy tables that can be read from one run alone."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from cfl.attribution.groups import group_of
from cfl.metrics.fgt import fgt_curves
from cfl.runs.run import Run

HEADLINE = "probe == 1 and trained_on == 2"
"""The rows that `localize` is about: task 1's probe, while task 2 was learned."""


def curves(run: Run) -> pd.DataFrame:
    """The loss and FgT of every window's test set at every checkpoint."""
    checkpoint, column = np.indices(run.losses.shape).reshape(2, -1)
    values = {"loss": run.losses.ravel(), "fgt": fgt_curves(run.losses).ravel()}
    return pd.DataFrame({"checkpoint": checkpoint, "window": np.array(_windows(run))[column], **values})


def by_window(run: Run) -> pd.DataFrame:
    """The final FgT, with its test-sampling error, and the final loss."""
    unknown = [None] * (run.losses.shape[1] - 1)
    errors = [*run.summary.get("fgt_error_by_window", unknown), run.summary.get("fgt_pooled_error")]
    best = [*run.summary.get("best_checkpoint_by_window", unknown), run.summary.get("best_checkpoint")]
    return pd.DataFrame(
        {
            "window": _windows(run),
            "fgt": fgt_curves(run.losses)[-1],
            "fgt_error": np.array(errors, float),
            "best_checkpoint": pd.array(best, "Int64"),
            "final_loss": run.losses[-1],
        }
    )


def layers_over_time(run: Run) -> pd.DataFrame:
    """Each layer group's share of each probe's change in loss, while each window was learned."""
    table = run.columns("attribution", "probe", "trained_on", "parameter", "contribution")
    groups = table.parameter.map({name: group_of(name) for name in table.parameter.unique()})
    by_group = table.assign(group=groups).groupby(["probe", "trained_on", "group"], sort=False)
    return by_group.contribution.sum().reset_index()


def fgt_by_layer(run: Run) -> pd.DataFrame:
    """Each window's probe FgT, split by layer group."""
    return run.columns("attribution_fgt", "probe", "group", "contribution", "probe_fgt", "residual")


def buffer_ages(run: Run) -> pd.DataFrame:
    """The examples in all buffers during each window, by their age in windows."""
    table = run.columns("buffers", "window", "origin", "examples")
    return table.assign(age=table.window - table.origin)[["window", "age", "examples"]]


def tensor_shares(run: Run) -> pd.DataFrame:
    table = run.columns(
        "attribution", "probe", "trained_on", "parameter", "elements", "units", "contribution"
    )
    elements, units = table.pop("elements"), table.pop("units")
    return table.assign(per_element=table.contribution / elements, per_unit=table.contribution / units)


def headline_series(run: Run) -> pd.DataFrame:
    """Each tensor's share of the headline, step by step."""
    columns = ("probe", "trained_on", "step", "parameter", "contribution", "true_change")
    return run.columns("attribution_series", *columns).query(HEADLINE)


def accuracy(run: Run) -> pd.DataFrame:
    return run.columns("accuracy", "checkpoint", "task", "accuracy", "loss")


def in_depth_order(groups: Iterable[str]) -> list[str]:
    """Layer groups from input to output. Those of an unknown model keep their order."""

    def depth(group: str) -> tuple[int, int]:
        block = re.match(r"block (\d+) ", group)
        return (1, int(block[1])) if block else ({"embeddings": 0, "norms": 3, "head": 4}.get(group, 2), 0)

    return sorted(dict.fromkeys(groups), key=depth)


def _windows(run: Run) -> list[str]:
    return [*map(str, range(1, run.losses.shape[1])), "pooled"]
