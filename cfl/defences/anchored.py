"""What the defences that look back to the previous window's model share."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from cfl.defences.base import Defence
from cfl.errors import require


class Anchored(Defence):
    """Holds the previous window's final weights, from window 2 on."""

    anchor: Tensor | None = None

    def on_window_start(self, window: int) -> None:
        self.anchor = self.federation.weights.flat() if window > 1 else None

    def state_dict(self) -> dict[str, Any]:
        return {"anchor": self.anchor}


def check_range(
    defence: Defence, name: str, low: float, high: float = math.inf, *, above: bool = False
) -> None:
    """Refuse an argument outside [low, high], or with `above`, (low, high]. None passes."""
    value = getattr(defence, name)
    bounds = f"above {low}" if above else f"{low} or more"
    require(
        value is None or (math.isfinite(value) and low <= value <= high and not (above and value == low)),
        f"--defences.{name} of {type(defence).__name__} must be {bounds}"
        f"{f', and at most {high}' if high < math.inf else ''}, not {value}.",
    )
