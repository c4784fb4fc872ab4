"""What a device's loss may gain. A declared penalty needs no user code, so the fast engine can apply it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class NormPull:
    """strength · ‖w − centre‖₂, with subgradient 0 at 0. Its gradient is clipped with the loss's."""

    centre: Tensor
    strength: float


@dataclass(frozen=True)
class QuadraticPull:
    """½ Σ stiffness · (w − centre)², with one stiffness for all weights or a flat tensor of them.

    It is applied in proximal form after each step, w ← centre + (w − centre) / (1 + rate · stiffness),
    which cannot diverge. Clipping does not touch it.
    """

    centre: Tensor
    stiffness: Tensor | float


@dataclass(frozen=True)
class Teacher:
    """strength · T² · KL(teacher ‖ device) at temperature T, as a mean over the batch's loss terms.

    The teacher is the model with these flat weights and no dropout. It needs a task that has `logits`.
    """

    weights: Tensor
    strength: float
    temperature: float


def shrinkage(penalties: Sequence[Penalty], rate: float) -> tuple[Tensor, Tensor | float] | None:
    """All quadratic pulls as one: the centre, and the share of the way to it that each step ends with."""
    pulls = [each for each in penalties if isinstance(each, QuadraticPull)]
    if not pulls:
        return None
    centre, stiffness = pulls[0].centre, pulls[0].stiffness
    for pull in pulls[1:]:
        stiffness = stiffness + pull.stiffness
        centre = centre.lerp(pull.centre, pull.stiffness / (stiffness + (stiffness == 0)))
    return centre, rate * stiffness / (1 + rate * stiffness)


PenaltyFunction = Callable[[Any, dict[str, Tensor], dict[str, Tensor]], Tensor | float]
"""A device's model, its trained parameters by name and its batch, to a scalar."""

Penalty = NormPull | QuadraticPull | Teacher | PenaltyFunction
