"""Plain names for what a run does against forgetting, read from its dotted config keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

STATIC = "static"
NO_MEMORY = "no memory"

_NAMES = {
    "NoReplay": NO_MEMORY,
    "NaiveUniform": "naive uniform",
    "ApproximateUniform": "approximate uniform",
    "FixedProportion": "fixed proportion",
    "Unbounded": "unbounded",
    "ModelRegularizer": "regularised",
}


def strategy(config: Mapping[str, Any]) -> str:
    """The strategy, without its buffer size or regularisation weight. For `localize`, the scenario."""
    if "scenario" in config:
        return str(config["scenario"]).upper()
    if config.get("federated.schedule") == "static":
        return STATIC
    name = _name(config.get("replay") or "NoReplay")
    if "replay.p" in config:
        name += f" p={config['replay.p']}"
    if regularizer := config.get("regularizer"):
        return _name(regularizer) if name == NO_MEMORY else f"{name} + {_name(regularizer)}"
    return name


def buffer_size(config: Mapping[str, Any]) -> int | None:
    """N_past: 0 without replay, and None where there is no bound."""
    if config.get("federated.schedule") == "static":
        return None
    return 0 if _name(config.get("replay") or "NoReplay") == NO_MEMORY else config.get("replay.size")


def label(config: Mapping[str, Any]) -> str:
    """The strategy with its size and weight, such as `approximate uniform N=100`."""
    name = strategy(config)
    if name != STATIC and config.get("regularizer.mu") is not None:
        name += f" μ={config['regularizer.mu']}"
    return f"{name} N={size}" if (size := buffer_size(config)) else name


def _name(class_path: str) -> str:
    name = class_path.rpartition(".")[2]
    return _NAMES.get(name, name) if class_path == name or class_path.startswith("cfl.") else name
