"""Model regularisation (Dupuy et al., "Quantifying Catastrophic Forgetting in Continual Federated Learning")."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from cfl.errors import require

if TYPE_CHECKING:
    from torch import Tensor


class Regularizer(ABC):
    """A term added to each device's loss, from window 2 on."""

    @abstractmethod
    def penalty(self, parameters: dict[str, Tensor], anchor: dict[str, Tensor]) -> Tensor:
        """A scalar, from the device's parameters and their values at the end of the previous window."""


class ModelRegularizer(Regularizer):
    """μ‖w − anchor‖₂: one norm over all parameters, not squared, with subgradient 0 at 0.

    Args:
        mu: The weight of the norm in the loss.
    """

    def __init__(self, mu: float = 0.001) -> None:
        require(0 <= mu < math.inf, f"--regularizer.mu must be 0 or more, not {mu}.")
        self.mu = mu

    def penalty(self, parameters: dict[str, Tensor], anchor: dict[str, Tensor]) -> Tensor:
        from cfl.runtime.weights import norm

        return self.mu * norm(value - anchor[name] for name, value in parameters.items())
