"""Choose the engine for a run, and say why."""

from __future__ import annotations

from torch import nn

from cfl.data.base import FederatedData
from cfl.engines.base import Engine, LocalTraining
from cfl.engines.fast.engine import FastEngine, why_not_fast
from cfl.engines.reference import ReferenceEngine
from cfl.errors import require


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
    require(
        choice in ("auto", "fast", "reference"),
        f"--federated.engine is auto, fast or reference, not {choice}.",
    )
    reason = (
        "--federated.engine asks for it" if choice == "reference" else why_not_fast(module, data, training)
    )
    if reason is None:
        engine = FastEngine(module, data, training, eval_batch_size, memory_budget_mb)
        return engine, f"the model is a stock {type(module.net).__name__} trained by plain SGD"
    require(choice != "fast", f"--federated.engine fast does not apply: {reason}. Use auto or reference.")
    return ReferenceEngine(module, data, training, eval_batch_size), reason
