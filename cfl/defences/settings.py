"""The keys that choose defences."""

from __future__ import annotations

from cfl.config.plugins import Slot

REPLAY = Slot(
    "replay",
    "NoReplay",
    "cfl.defences.replay.ReplayStrategy",
    {
        name: f"cfl.defences.strategies.{name}"
        for name in ("NoReplay", "NaiveUniform", "ApproximateUniform", "FixedProportion", "Unbounded")
    },
    keeps_arguments=True,
)
REGULARIZER = Slot(
    "regularizer",
    None,
    "cfl.defences.regularizer.Regularizer",
    {"ModelRegularizer": "cfl.defences.regularizer.ModelRegularizer"},
)
DEFENCES = Slot(
    "defences",
    None,
    "cfl.defences.base.Defence",
    {
        "ServedAverage": "cfl.defences.served_average.ServedAverage",
        "WindowAverage": "cfl.defences.window_average.WindowAverage",
        "ImportanceAverage": "cfl.defences.importance_average.ImportanceAverage",
        "SI": "cfl.defences.si.SI",
        "EWC": "cfl.defences.ewc.EWC",
        "Distillation": "cfl.defences.distillation.Distillation",
        "FedProx": "cfl.defences.fedprox.FedProx",
    },
)
