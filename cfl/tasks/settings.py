"""The keys of the tasks, apart from them so that `--help` need not load torch."""

from __future__ import annotations

from dataclasses import dataclass

from cfl.config.plugins import Slot
from cfl.data.sizes import scratch_size
from cfl.errors import require

MODEL = Slot(
    "model",
    "MaskedLM",
    "lightning.pytorch.LightningModule",
    {"MaskedLM": "cfl.tasks.masked_lm.MaskedLM", "CNN": "cfl.tasks.cnn.CNN"},
    {"MaskedLM": "cfl.tasks.settings.MaskedLMOptions"},
    hint=" A hub name or folder goes in --model.name.",
)


@dataclass
class MaskedLMOptions:
    """A Hugging Face masked LM.

    Args:
        name: A hub name, a folder, or scratch:SIZE (nano, micro, tiny, mini, small or base).
        dropout: Replaces every dropout rate of the model; null keeps its own.
    """

    name: str = "scratch:tiny"
    dropout: float | None = None

    def __post_init__(self) -> None:
        scratch_size(self.name)
        require(0 <= (self.dropout or 0) < 1, f"--model.dropout must be in [0, 1), not {self.dropout}.")
