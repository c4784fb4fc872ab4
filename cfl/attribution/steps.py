"""A path's steps on disk, for analyses of the user's own."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from cfl.attribution.integral import PathStep
from cfl.runs.checkpoint import save_tensors
from cfl.runtime.weights import Weights


def save_step(folder: Path, number: int, weights: Weights, by_probe: Mapping[Any, PathStep]) -> None:
    gradients = {probe: step.gradient for probe, step in by_probe.items()}
    save_gradients(folder, number, weights, next(iter(by_probe.values())).delta, gradients)


def save_gradients(
    folder: Path, number: int, weights: Weights, delta: Tensor, by_probe: Mapping[Any, Tensor]
) -> None:
    """One file, with `delta/TENSOR` and the path-averaged `gradient/PROBE/TENSOR`."""
    flats = {"delta": delta} | {f"gradient/{probe}": gradient for probe, gradient in by_probe.items()}
    tensors = {f"{k}/{name}": view.clone() for k in flats for name, view in weights.views(flats[k]).items()}
    save_tensors(folder / f"step-{number:07d}.safetensors", tensors)
