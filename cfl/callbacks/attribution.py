"""Split a federated run's forgetting by layer and by device.

The server's rounds are a path of weights, one step a round, so the integral of Wiewel and Yang,
"Localizing Catastrophic Forgetting in Neural Networks", applies to it. That use of it is ours.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cfl.attribution.groups import group_of
from cfl.attribution.integral import PathIntegral, Shares
from cfl.attribution.probe import loss_and_gradient, standard_error
from cfl.attribution.settings import AttributionConfig
from cfl.attribution.tables import Record, write_attribution
from cfl.callbacks.base import Callback, Round
from cfl.errors import require
from cfl.federated.loop import Simulation
from cfl.runtime import rng
from cfl.tasks.losses import batch_loss

log = logging.getLogger(__name__)


def server_rate(optimizer: torch.optim.Optimizer) -> float:
    """The rate of a server whose step is a weighted sum of the round's device deltas. Any other is refused."""
    settings = optimizer.param_groups[0]
    extras = [name for name in ("momentum", "weight_decay", "maximize") if settings.get(name)]
    require(
        type(optimizer) is torch.optim.SGD and not extras,
        f"--attribution.by_device needs plain SGD on the server: with {', '.join(extras) or type(optimizer).__name__}, "
        "a round's update is not a weighted sum of its devices' deltas, so it has no exact split by device. "
        "Use --federated.server_optimizer SGD with no momentum or weight decay, or --attribution.by_device false.",
    )
    return float(settings["lr"])


class FederatedAttribution(Callback):
    """Tracks a probe of every window from checkpoint 1 on, since any of them may turn out to be its best."""

    def __init__(self, config: AttributionConfig) -> None:
        self.config = config
        self.integrals: dict[int, PathIntegral] = {}
        self.shares: dict[tuple[int, int], Shares] = {}
        """By (probe, window trained on)."""
        self.by_device: dict[tuple[int, int], np.ndarray] = {}
        """By (window trained on, device): the examples trained on, then a share for each probe."""
        self._saved: dict[int, Any] = {}

    def on_fit_start(self, run: Simulation) -> None:
        test, sizes = run.data.partition.test, dict(zip(run.weights.tensors, run.weights.sizes, strict=True))
        window_of = test.labels()[1]
        self.positions: dict[int, np.ndarray] = {}
        for window in np.unique(window_of).tolist():
            order = rng.generator("probe", window).permutation(np.flatnonzero(window_of == window))
            positions = self.positions[window] = np.sort(order[: self.config.probe_size])
            probe = partial(_probe, run, test.rows[positions], int(run.state.losses.counts[positions].sum()))
            self.integrals[window] = PathIntegral(
                probe,
                sizes,
                self.config.rule,
                self.config.tolerance,
                per_element=False,
                name=f"window {window}'s probe",
            )
            if window in self._saved:
                self.integrals[window].load_state_dict(self._saved[window])

    def on_round_end(self, run: Simulation, round: Round) -> None:
        if round.window == 1 or not round.jobs:
            return
        try:
            directions = []
            for integral in self.integrals.values():
                step = integral.step(round.before, round.after)
                directions += [step.gradient] if self.config.by_device else []
            if directions:
                self._split_by_device(run, round, torch.stack(directions))
        finally:
            run.weights.load(round.after)

    def _split_by_device(self, run: Simulation, round: Round, directions: Tensor) -> None:
        """Run the cohort again, and keep only each delta's products with the path-averaged gradients."""
        parameters = sum(parameter.numel() for parameter in run.weights.parameters.values())
        directions[:, :parameters] *= server_rate(run.state.server.optimizer)
        run.weights.load(round.before)
        mine, products = run.my_positions(round.jobs), np.zeros((len(round.jobs), len(directions)))
        products[mine] = run.engine.project([round.jobs[i] for i in mine], run.state.anchor, directions)
        products = run.ranks.sum_array(products) / sum(job.weight for job in round.jobs)
        for job, shares in zip(round.jobs, products, strict=True):
            key = (round.window, job.device)
            self.by_device[key] = self.by_device.get(key, 0.0) + np.append(job.examples, shares)

    def on_window_end(self, run: Simulation, window: int) -> None:
        if window > 1:
            self.shares |= {(probe, window): integral.take() for probe, integral in self.integrals.items()}

    def on_fit_end(self, run: Simulation) -> None:
        if not run.ranks.is_rank_zero:
            return
        shapes = {name: tensor.shape for name, tensor in run.weights.tensors.items()}
        records = [
            self._record(run, probe, window - 1, window, shares)
            for (probe, window), shares in sorted(self.shares.items())
        ]
        write_attribution(run.folder.path, records, shapes)
        run.folder.write_table("attribution_fgt", self._fgt_table(run))
        if self.config.by_device:
            run.folder.write_table("attribution_devices", self._device_table(run))
        if capped := sum(shares.capped_steps for shares in self.shares.values()):
            log.warning(
                f"Attribution hit its refinement cap on {capped} steps, so some residuals are above the tolerance: "
                "see attribution_totals.parquet. Shorter rounds help: lower --federated.client_lr."
            )

    def _record(self, run: Simulation, probe: int, first: int, last: int, shares: Shares) -> Record:
        """`shares` between two checkpoints, with the probe's error and the whole test set's change."""
        losses, positions = run.state.losses, self.positions[probe]
        before, after = (losses.sums[checkpoint][positions] for checkpoint in (first, last))
        population = len(losses.index.in_window(probe))
        error = standard_error(before, after, losses.counts[positions], population)
        full = losses.matrix()[:, probe - 1]
        return Record(probe, last, shares, error, float(full[last] - full[first]))

    def _fgt_table(self, run: Simulation) -> pd.DataFrame:
        """Each window's FgT by layer group: the integral from its best checkpoint to the last."""
        groups, last, rows = [group_of(name) for name in run.weights.tensors], run.data.partition.windows, []
        for probe in self.integrals:
            best = run.summary["best_checkpoint_by_window"][probe - 1]
            if best is None:
                continue
            path = [self.shares[probe, window] for window in range(best + 1, last + 1)]
            by_tensor = torch.stack([shares.by_tensor for shares in path]).sum(0)
            total = replace(
                path[0], by_tensor=by_tensor, true_change=sum(shares.true_change for shares in path)
            )
            record = self._record(run, probe, best, last, total)
            facts = (best, total.true_change, record.standard_error, total.residual, record.full_change)
            by_group = pd.Series(by_tensor.numpy()).groupby(np.array(groups), sort=False).sum()
            rows += [(probe, group, share, *facts) for group, share in by_group.items()]
        names = ["best_checkpoint", "probe_fgt", "probe_fgt_error", "residual", "full_fgt"]
        return pd.DataFrame(rows, columns=["probe", "group", "contribution", *names])

    def _device_table(self, run: Simulation) -> pd.DataFrame:
        ids = run.data.partition.device_ids
        rows = [
            (probe, window, ids[device], int(values[0]), values[column])
            for column, probe in enumerate(self.integrals, 1)
            for (window, device), values in sorted(self.by_device.items())
        ]
        return pd.DataFrame(rows, columns=["probe", "trained_on", "device_id", "examples", "contribution"])

    def state_dict(self) -> dict[str, Any]:
        return {
            "integrals": {window: integral.state_dict() for window, integral in self.integrals.items()},
            "shares": {key: shares.state_dict() for key, shares in self.shares.items()},
            "device_keys": np.array(list(self.by_device), np.int64),
            "device_values": np.array(list(self.by_device.values())),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state["integrals"]
        self.shares = {key: Shares(**shares) for key, shares in state["shares"].items()}
        self.by_device = dict(
            zip(map(tuple, state["device_keys"].tolist()), state["device_values"], strict=True)
        )


def _probe(run: Simulation, rows: np.ndarray, count: int, flat: Tensor) -> tuple[float, Tensor]:
    """The mean loss on `rows` at `flat`, and its gradient. Each rank computes its share of the rows."""
    mine = run.ranks.share(rows)
    if run.weights.buffers:  # an engine gives BatchNorm's statistics no gradient

        def terms() -> Iterator[Tensor]:
            size = run.engine.eval_batch_size
            for start in range(0, len(mine), size):
                yield (
                    batch_loss(run.model, run.data, mine[start : start + size], None)[0].double().sum()
                    / count
                )

        loss, gradient = loss_and_gradient(run.model, run.weights, flat, terms)
    else:
        run.weights.load(flat)
        sums, counts, gradient = run.engine.gradient(mine)
        loss, gradient = sums.sum() / count, gradient.mul_(int(counts.sum()) / count)
    return float(run.ranks.sum_array(np.array([loss]))[0]), run.ranks.sum(gradient)
