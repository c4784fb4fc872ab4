"""From a config to the parts that steer a run."""

from __future__ import annotations

import copy
import logging
from typing import Any

from cfl.commands.keys import FitConfig
from cfl.config.plugins import Plugin
from cfl.defences.adapters import NormRegularization, Regularization, Replay
from cfl.defences.base import Defence
from cfl.defences.regularizer import ModelRegularizer
from cfl.defences.strategies import NoReplay
from cfl.federated.aggregation import Aggregator, UniformMean
from cfl.federated.sampling import Sampler
from cfl.federated.server import TorchOptimizer
from cfl.federated.state import Parts
from cfl.runtime.stateful import overrides

log = logging.getLogger(__name__)


def build_parts(config: FitConfig) -> Parts:
    settings = config.federated
    return Parts(
        _fresh(settings.sampler) or Sampler(),
        _defences(config),
        _fresh(settings.aggregator) or (Aggregator() if settings.weighting == "examples" else UniformMean()),
        _fresh(settings.server_rule) or TorchOptimizer(settings.server_optimizer.build),
    )


def needs_reference(parts: Parts) -> str | None:
    """Why these parts rule out the fast engine, if they do."""
    if parts.aggregator.clip_norm:
        return "deltas are clipped"
    owners = [getattr(d, "regularizer", d) for d in parts.defences if overrides(d, Defence, "penalty")]
    return f"the penalty of {type(owners[0]).__name__} is a function, not a declared one" if owners else None


def _fresh(plugin: Plugin | None) -> Any:
    """A caller's object is copied, so that one run's state does not reach the next."""
    return None if plugin is None else copy.deepcopy(plugin.build())


def _defences(config: FitConfig) -> list[Defence]:
    strategy, regularizer = config.replay.build(), config.regularizer.build() if config.regularizer else None
    defences: list[Defence] = [] if type(strategy) is NoReplay else [Replay(strategy)]
    if type(regularizer) is ModelRegularizer:
        defences.append(NormRegularization(regularizer.mu))
    elif regularizer is not None:
        defences.append(Regularization(regularizer))
    defences += map(_fresh, config.defences)
    if defences and config.federated.schedule == "static":
        log.info("Under the static schedule each device holds all of its data, so the defences are off.")
        return []
    return defences
