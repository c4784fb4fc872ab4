"""The `attribution.*` keys of `fit`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from cfl.errors import at_least


@dataclass
class AttributionConfig:
    """Split forgetting by layer and by device.

    Args:
        enabled: Split each window's change in loss by parameter.
        by_device: Also split it by device. This runs every cohort twice, and needs plain SGD on the server.
        rule: How each round's path is integrated.
        probe_size: Test examples of each window whose loss is tracked.
        tolerance: The adaptive rule refines a round whose relative residual is above this.
        save_steps: Keep each round's delta and path-averaged gradients in steps/: 4 × (1 + windows) bytes for
            each parameter and round.
    """

    enabled: bool = False
    by_device: bool = False
    rule: Literal["left", "trapezoid", "adaptive"] = "adaptive"
    probe_size: int = 256
    tolerance: float = 0.001
    save_steps: bool = False

    @property
    def active(self) -> bool:
        return self.enabled or self.by_device or self.save_steps

    def __post_init__(self) -> None:
        at_least(1, "attribution", self, "probe_size")
        at_least(0, "attribution", self, "tolerance")
