"""Callbacks that the tests of real processes name by class path. The environment says what they do."""

import os
import signal
from pathlib import Path

import torch

import cfl


class SaveRounds(cfl.Callback):
    def on_round_end(self, run, round):
        torch.save(round.after - round.before, run.folder.path / f"delta-{round.index}-{run.ranks.index}.pt")


class Mishap(cfl.Callback):
    """`MISHAP=rank,what` strikes in round 2."""

    def on_round_start(self, run, jobs):
        Path(run.folder.path, f"pid-{run.ranks.index}").write_text(str(os.getpid()))
        rank, _, what = os.environ.get("MISHAP", "").partition(",")
        if rank == str(run.ranks.index) and len(run.state.rounds) == 1:
            if what == "raise":
                raise cfl.CflError("the toaster is on fire")
            os.kill(os.getpid(), getattr(signal, what))
