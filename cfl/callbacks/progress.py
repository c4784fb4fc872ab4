"""Progress with the time left: a bar on a terminal, and a line for each window in a log file."""

from __future__ import annotations

import logging
import time

from tqdm import tqdm

from cfl.callbacks.base import Callback, LiveRun
from cfl.engines.jobs import Round

log = logging.getLogger(__name__)


class Progress(Callback):
    bar: tqdm | None = None

    def on_fit_start(self, run: LiveRun) -> None:
        self.total = run.data.partition.windows * run.config.federated.rounds_per_window
        self.first, self.started = len(run.state.rounds), time.monotonic()
        quiet = None if log.isEnabledFor(logging.INFO) else True
        self.bar = tqdm(
            total=self.total, initial=self.first, unit="round", smoothing=0, leave=False, disable=quiet
        )

    def on_round_end(self, run: LiveRun, round: Round) -> None:
        assert self.bar is not None
        self.bar.set_description(f"window {round.window}/{run.data.partition.windows}", refresh=False)
        self.bar.set_postfix_str(f"train loss {round.record['train_loss']:.3f}", refresh=False)
        self.bar.update()

    def on_window_end(self, run: LiveRun, window: int) -> None:
        done = len(run.state.rounds)
        if self.bar is not None and self.bar.disable and done > self.first:
            left = (time.monotonic() - self.started) * (self.total - done) / (done - self.first)
            log.info(
                f"Window {window}/{run.data.partition.windows}: pooled test loss "
                f"{run.state.losses.pooled()[-1]:.4f}, {tqdm.format_interval(left)} left."
            )

    def teardown(self, run: LiveRun, error: BaseException | None) -> None:
        if self.bar is not None:
            self.bar.close()
