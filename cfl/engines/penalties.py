"""What a device's loss may gain. A declared penalty needs no user code, so the fast engine can apply it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class NormPull:
    """strength · ‖w − centre‖₂, with subgradient 0 at 0. Its gradient is clipped with the loss's."""

    centre: Tensor
    strength: float


PenaltyFunction = Callable[[Any, dict[str, Tensor], dict[str, Tensor]], Tensor | float]
"""A device's model, its trained parameters by name and its batch, to a scalar."""

Penalty = NormPull | PenaltyFunction
