"""Choose the engine for a run, and say why."""

from __future__ import annotations

from torch import nn

from cfl.data.base import FederatedData
from cfl.engines.base import Engine, LocalTraining
from cfl.engines.reference import ReferenceEngine


def select_engine(
    choice: str,
    module: nn.Module,
    data: FederatedData,
    training: LocalTraining,
    *,
    eval_batch_size: int = 256,
    memory_budget_mb: int | None = None,
) -> tuple[Engine, str]:
    """The engine that `choice` (auto, fast or reference) gives for this run, and the reason."""
    return ReferenceEngine(module, data, training, eval_batch_size), "it is the only engine"
