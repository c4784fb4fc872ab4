"""Li and Hoiem, "Learning without Forgetting" (2016).

Devices add strength · T² · KL(w_{t−1}'s outputs ‖ their own) on their new data, both softened by the temperature T.
"""

from __future__ import annotations

from collections.abc import Sequence

from cfl.defences.anchored import Anchored, check_range
from cfl.engines.penalties import Penalty, Teacher
from cfl.errors import require
from cfl.runtime.stateful import overrides
from cfl.tasks.base import Task


class Distillation(Anchored):
    """Devices also match the previous window's model on their new data.

    Args:
        strength: The weight of the match. At 1 it counts about as much as the labels do.
        temperature: Divides both models' logits.
    """

    def __init__(self, strength: float = 1.0, temperature: float = 2.0) -> None:
        self.strength, self.temperature = strength, temperature
        check_range(self, "strength", 0)
        check_range(self, "temperature", 0, above=True)

    def setup(self) -> None:
        require(
            overrides(self.federation.engine.task, Task, "logits"),
            f"Distillation needs logits. Make {type(self.federation.model).__name__} a cfl.Task with a method "
            "logits(batch), or choose another defence.",
        )

    def declared_penalties(self) -> Sequence[Penalty]:
        if self.anchor is None or not self.strength:
            return ()
        return [Teacher(self.anchor, self.strength, self.temperature)]
