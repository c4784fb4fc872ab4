"""Continual federated learning: how much a model forgot, where, and what stops it.

The names in `__all__` are the public interface. Each is imported on first use, so `import cfl` is quick.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "cfl.api": ("fit", "inspect"),
    "cfl.runs.run": ("Run", "load_run"),
    "cfl.errors": ("CflError", "Interrupted"),
    "cfl.metrics.torch_metrics": ("Forgetting", "LossMatrix", "Perplexity"),
    "cfl.defences.replay": ("Holdings", "ReplayBuffer", "ReplayStrategy"),
    "cfl.defences.strategies": (
        "ApproximateUniform",
        "FixedProportion",
        "NaiveUniform",
        "NoReplay",
        "Unbounded",
    ),
    "cfl.defences.regularizer": ("ModelRegularizer", "Regularizer"),
    "cfl.attribution.callback": ("ForgettingAttribution",),
    "cfl.callbacks.base": ("Callback",),
    "cfl.data.base": ("FederatedData", "Partition", "RowIndex"),
    "cfl.data.text": ("TextData",),
    "cfl.tasks.masked_lm": ("MaskedLM",),
}
__all__ = sorted(name for names in _HOMES.values() for name in names)

if TYPE_CHECKING:
    from cfl.api import fit as fit
    from cfl.api import inspect as inspect
    from cfl.attribution.callback import ForgettingAttribution as ForgettingAttribution
    from cfl.callbacks.base import Callback as Callback
    from cfl.data.base import FederatedData as FederatedData
    from cfl.data.base import Partition as Partition
    from cfl.data.base import RowIndex as RowIndex
    from cfl.data.text import TextData as TextData
    from cfl.defences.regularizer import ModelRegularizer as ModelRegularizer
    from cfl.defences.regularizer import Regularizer as Regularizer
    from cfl.defences.replay import Holdings as Holdings
    from cfl.defences.replay import ReplayBuffer as ReplayBuffer
    from cfl.defences.replay import ReplayStrategy as ReplayStrategy
    from cfl.defences.strategies import ApproximateUniform as ApproximateUniform
    from cfl.defences.strategies import FixedProportion as FixedProportion
    from cfl.defences.strategies import NaiveUniform as NaiveUniform
    from cfl.defences.strategies import NoReplay as NoReplay
    from cfl.defences.strategies import Unbounded as Unbounded
    from cfl.errors import CflError as CflError
    from cfl.errors import Interrupted as Interrupted
    from cfl.metrics.torch_metrics import Forgetting as Forgetting
    from cfl.metrics.torch_metrics import LossMatrix as LossMatrix
    from cfl.metrics.torch_metrics import Perplexity as Perplexity
    from cfl.runs.run import Run as Run
    from cfl.runs.run import load_run as load_run
    from cfl.tasks.masked_lm import MaskedLM as MaskedLM


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'cfl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
