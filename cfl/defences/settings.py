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
DEFENCES = Slot("defences", None, "cfl.defences.base.Defence")
