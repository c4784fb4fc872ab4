"""Writes words.parquet as a run ends."""

from __future__ import annotations

from cfl.callbacks.base import Callback, LiveRun
from cfl.engines.base import Engine
from cfl.federated.forgotten import word_table


class ForgottenWords(Callback):
    def __init__(self, engine: Engine, min_devices: int) -> None:
        self.engine, self.min_devices = engine, min_devices

    def on_fit_end(self, run: LiveRun) -> None:
        table = word_table(run.state.losses, self.engine, run.summary["forgotten_windows"], self.min_devices)
        if table is not None:
            run.folder.write_table("words", table)
