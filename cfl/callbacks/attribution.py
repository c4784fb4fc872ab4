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
from cfl.attribution.integral import PathIntegral, PathStep, Shares
from cfl.attribution.probe import loss_and_gradient, standard_error
from cfl.attribution.settings import AttributionConfig
from cfl.attribution.steps import save_step
from cfl.attribution.tables import Record, write_attribution
from cfl.callbacks.base import Callback, LiveRun
from cfl.engines.jobs import Round
from cfl.errors import require
from cfl.federated.loop import Simulation
from cfl.federated.training import my_positions
from cfl.runtime import rng

log = logging.getLogger(__name__)

DOT_PIECE = 2**17
"""Long dot products are summed in float64 from pieces of this length."""


class FederatedAttribution(Callback):
    """Tracks a probe of every window from checkpoint 1 on, since any of them may turn out to be its best."""

    def __init__(self, config: AttributionConfig, simulation: Simulation) -> None:
        parts = simulation.parts
        require(
            not config.by_device or (parts.server.rate() is not None and parts.aggregator.divisor(1.0)),
            "--attribution.by_device needs plain SGD on the server, and a weighted mean: otherwise a round's update "
            "is not a weighted sum of its devices' deltas, so it has no exact split by device. "
            "Use --federated.server_optimizer SGD with no momentum or weight decay, or --attribution.by_device false.",
        )
        self.config, self.simulation = config, simulation
        self.integrals: dict[int, PathIntegral] = {}
        self.shares: dict[tuple[int, int], Shares] = {}
        """By (probe, window trained on)."""
        self.by_device: dict[tuple[int, int], np.ndarray] = {}
        """By (window trained on, device): the examples trained on, then a share for each probe."""
        self._saved: dict[int, Any] = {}

    def on_fit_start(self, run: LiveRun) -> None:
        test, sizes = run.data.partition.test, dict(zip(run.weights.tensors, run.weights.sizes, strict=True))
        window_of, self._at = test.labels()[1], self.simulation.served(run.weights.flat())
        self.positions: dict[int, np.ndarray] = {}
        for window in np.unique(window_of).tolist():
            order = rng.generator("probe", window).permutation(np.flatnonzero(window_of == window))
            positions = self.positions[window] = np.sort(order[: self.config.probe_size])
            probe = partial(
                _probe, self.simulation, test.rows[positions], int(run.state.losses.counts[positions].sum())
            )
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

    def on_window_start(self, run: LiveRun, window: int) -> None:
        self._follow(run)

    def on_round_end(self, run: LiveRun, round: Round) -> None:
        steps = self._follow(run, bool(round.jobs))  # devices have shares even where their deltas cancel
        if steps and round.jobs and self.config.by_device:
            self._split_by_device(round, torch.stack([step.gradient for step in steps.values()]))

    def on_window_end(self, run: LiveRun, window: int) -> None:
        self._follow(run)
        if window > 1:
            self.shares |= {(probe, window): integral.take() for probe, integral in self.integrals.items()}

    def _follow(self, run: LiveRun, always: bool = False) -> dict[int, PathStep]:
        """Integrate up to the weights that are served now, whatever moved them. Return steps that are needed."""
        trained = run.weights.flat()
        before, self._at = self._at, self.simulation.served(trained.clone())
        if run.state.window == 1 or (not always and torch.equal(before, self._at)):
            return {}
        steps: dict[int, PathStep] = {}
        try:
            for probe, integral in self.integrals.items():
                step = integral.step(before, self._at)
                steps |= {probe: step} if self.config.by_device or self.config.save_steps else {}
        finally:
            run.weights.load(trained)
        if self.config.save_steps and run.ranks.is_rank_zero:
            done = sum(shares.steps for (each, _), shares in self.shares.items() if each == probe)
            save_step(run.folder.path / "steps", done + integral.shares.steps, run.weights, steps)
        return steps

    def _split_by_device(self, round: Round, directions: Tensor) -> None:
        """Run the cohort again, and keep only each delta's products with the path-averaged gradients."""
        run, weights = self.simulation, self.simulation.weights
        directions *= run.served(weights.zeros() + 1) - run.served(weights.zeros())
        directions[:, : sum(each.numel() for each in weights.parameters.values())] *= (
            run.parts.server.rate() or 0.0
        )
        mine, products = (
            my_positions(run.engine, run.ranks, round.jobs),
            np.zeros((len(round.jobs), len(directions))),
        )
        weights.load(round.before)
        try:
            for numbers, part in run.engine.deltas([round.jobs[i] for i in mine], round.penalties):
                assert part.deltas is not None
                pieces = zip(part.deltas.split(DOT_PIECE, 1), directions.split(DOT_PIECE, 1), strict=True)
                dots = torch.stack([delta @ direction.T for delta, direction in pieces])
                products[mine[numbers]] = dots.sum(0, dtype=torch.float64).cpu().numpy()
        finally:
            weights.load(round.after)
        divisor = run.parts.aggregator.divisor(sum(job.weight for job in round.jobs))
        for job, shares in zip(round.jobs, run.ranks.sum_array(products), strict=True):
            key, values = (round.window, job.device), np.append(job.examples, shares * job.weight / divisor)
            self.by_device[key] = self.by_device.get(key, 0.0) + values

    def on_fit_end(self, run: LiveRun) -> None:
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

    def _record(self, run: LiveRun, probe: int, first: int, last: int, shares: Shares) -> Record:
        """`shares` between two checkpoints, with the probe's error and the whole test set's change."""
        losses, positions = run.state.losses, self.positions[probe]
        before, after = (losses.sums[checkpoint][positions] for checkpoint in (first, last))
        population = len(losses.index.in_window(probe))
        error = standard_error(before, after, losses.counts[positions], population)
        full = losses.matrix()[:, probe - 1]
        return Record(probe, last, shares, error, float(full[last] - full[first]))

    def _fgt_table(self, run: LiveRun) -> pd.DataFrame:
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

    def _device_table(self, run: LiveRun) -> pd.DataFrame:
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
            task, size = run.engine.task, run.engine.eval_batch_size
            for start in range(0, len(mine), size):
                batch = task.batch_on_device(run.engine.data, mine[start : start + size], None)
                yield task.checked_loss(batch)[0].double().sum() / count

        loss, gradient = loss_and_gradient(run.engine.task.network(), run.weights, flat, terms)
    else:
        run.weights.load(flat)
        found, gradient = run.engine.gradient(mine)
        loss, gradient = found.sums.sum() / count, gradient.mul_(int(found.counts.sum()) / count)
    return float(run.ranks.sum_array(np.array([loss]))[0]), run.ranks.sum(gradient)
