"""The server's step: a torch optimiser, fed minus the cohort's mean delta (Reddi et al.'s FedOpt)."""

from __future__ import annotations

import torch
from torch import Tensor

from cfl.config.plugins import Plugin
from cfl.errors import CflError
from cfl.runtime.weights import Weights


class Server:
    def __init__(self, weights: Weights, optimizer: Plugin) -> None:
        self.weights = weights
        self.optimizer: torch.optim.Optimizer = optimizer.build(list(weights.parameters.values()))

    @torch.no_grad()
    def step(self, mean_delta: Tensor) -> None:
        """Move the module's weights. Buffers, such as BatchNorm's statistics, are simply averaged."""
        deltas = self.weights.views(mean_delta)
        for name, parameter in self.weights.parameters.items():
            parameter.grad = -deltas[name]
        try:
            self.optimizer.step()
        except torch.OutOfMemoryError:
            raise
        except (TypeError, RuntimeError) as error:
            raise CflError(
                f"--federated.server_optimizer {type(self.optimizer).__name__} cannot step from a dense "
                f"gradient alone ({error}). Choose another, such as SGD or Adam."
            ) from error
        self.optimizer.zero_grad()
        for name, buffer in self.weights.buffers.items():
            buffer += deltas[name]
