"""From a finished simulation to its summary and its tables."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from cfl.federated.evaluation import Losses
from cfl.federated.loop import Simulation
from cfl.metrics.fgt import best_checkpoint, paired_error
from cfl.metrics.stability import instability
from cfl.metrics.torch_metrics import Forgetting, Perplexity
from cfl.runs.folder import RunFolder


def summarize(run: Simulation) -> dict[str, Any]:
    """The content of summary.json."""
    state, partition = run.state, run.partition
    losses, windows = state.losses, range(1, partition.windows + 1)
    sums, counts = losses.totals()
    forgetting, perplexity = Forgetting(partition.windows), Perplexity()
    for (checkpoint, column), loss_sum in np.ndenumerate(sums):
        forgetting.update(float(loss_sum), int(counts[checkpoint, column]), checkpoint, column + 1)
    perplexity.update(losses.sums[-1], losses.counts)
    fgt = forgetting.compute()

    matrix, pooled, window_of = losses.matrix(), losses.pooled(), losses.index.labels()[1]
    best = [best_checkpoint(matrix[:, window - 1]) for window in windows]

    def error(first: int | None, last: int, window: int | None = None) -> float:
        part = slice(None) if window is None else window_of == window
        if first is None:
            return np.nan
        return paired_error(losses.sums[first][part], losses.sums[last][part], losses.counts[part])

    warnings = instability(matrix, np.array([error(t - 1, t, t) for t in windows]), state.rounds)
    return {
        "command": "fit",
        "fgt_pooled": float(fgt["pooled"]),
        "fgt_pooled_error": error(best_checkpoint(pooled), -1),
        "fgt_mean": float(fgt["mean"]),
        "fgt_by_window": fgt["by_window"].reshape(-1).tolist(),
        "fgt_error_by_window": [error(best[t - 1], -1, t) for t in windows],
        "best_checkpoint": best_checkpoint(pooled),
        "best_checkpoint_by_window": best,
        "final_loss": float(pooled[-1]),
        "final_loss_by_window": matrix[-1].tolist(),
        **{f"{name}_by_window": losses.matrix(name)[-1].tolist() for name in losses.scores},
        "perplexity": float(perplexity.compute()),
        "validation_loss": float(state.validation.pooled()[-1]),
        "devices": len(partition.device_ids),
        "train_examples": len(partition.train),
        "test_examples": len(partition.test),
        "test_examples_by_window": partition.test.counts().sum(0).tolist(),
        "examples_trained": sum(row["examples"] for row in state.rounds) * run.settings.local_epochs,
        "stored_examples": int(np.sum(state.origins, axis=1).max()),
        "engine": run.engine.name,
        "seconds": state.seconds,
        "unstable": bool(warnings),
        "warnings": warnings,
    }


def write_results(run: Simulation, folder: RunFolder) -> None:
    """The tables and the final model."""
    state = run.state
    folder.write_table("losses", _loss_table(state.losses))
    if len(state.validation.index):
        folder.write_table("validation_losses", _loss_table(state.validation))
    folder.write_table("device_losses", _device_table(state.losses, run.partition.device_ids))
    folder.write_table("rounds", pd.DataFrame(state.rounds))
    window, origin = np.nonzero(state.origins)
    examples = np.array(state.origins)[window, origin]
    folder.write_table(
        "buffers", pd.DataFrame({"window": window + 1, "origin": origin + 1, "examples": examples})
    )
    for name in state.losses.scores:
        table = _loss_table(state.losses, name).rename(columns={"loss_sum": "score_sum"})
        folder.write_table(f"score_{name}", table)
    with run.serving():
        run.engine.task.save_model(folder.path, run.engine.data)


def _loss_table(losses: Losses, score: str | None = None) -> pd.DataFrame:
    sums, counts = losses.totals(score)
    checkpoint, column = np.indices(sums.shape).reshape(2, -1)
    loss_sum = np.where(counts > 0, sums, np.nan).ravel()
    return pd.DataFrame(
        {"checkpoint": checkpoint, "window": column + 1, "loss_sum": loss_sum, "count": counts.ravel()}
    )


def _device_table(losses: Losses, device_ids: list[str]) -> pd.DataFrame:
    offsets = losses.index.offsets
    starts = offsets[:-1][np.diff(offsets) > 0]
    device, window = (labels[starts] for labels in losses.index.labels())
    checkpoints = len(losses.sums)
    return pd.DataFrame(
        {
            "checkpoint": np.repeat(np.arange(checkpoints), len(starts)),
            "window": np.tile(window, checkpoints),
            "device_id": np.tile(np.array(device_ids, object)[device], checkpoints),
            "loss_sum": np.concatenate([np.add.reduceat(sums, starts) for sums in losses.sums]),
            "count": np.tile(np.add.reduceat(losses.counts, starts), checkpoints),
        }
    )
