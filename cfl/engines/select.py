"""Choose the engine for a run, and say why."""

from __future__ import annotations

from cfl.data.base import FederatedData
from cfl.engines.base import Engine, LocalTraining
from cfl.engines.fast.engine import FastEngine, why_not_fast
from cfl.engines.reference import ReferenceEngine
from cfl.errors import require
from cfl.tasks.base import Task


def select_engine(
    choice: str,
    task: Task,
    data: FederatedData,
    training: LocalTraining,
    *,
    obstacle: str | None = None,
    eval_batch_size: int = 256,
    memory_budget_mb: int | None = None,
) -> tuple[Engine, str]:
    """The engine that `choice` (auto, fast or reference) gives for this run, and the reason.

    `obstacle` is anything else that is known to rule out the fast engine.
    """
    reason = (
        "--federated.engine asks for it" if choice == "reference" else obstacle or why_not_fast(task, data)
    )
    if reason is None:
        engine = FastEngine(task, data, training, eval_batch_size, memory_budget_mb)
        return engine, f"the model is a stock {type(task.net).__name__} trained by plain SGD"
    require(choice != "fast", f"--federated.engine fast does not apply: {reason}. Use auto or reference.")
    return ReferenceEngine(task, data, training, eval_batch_size), reason
