"""The `wandb.*` keys."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass
class WandbConfig:
    """Logging to Weights & Biases.

    Args:
        mode: auto is online with a login and offline without one.
        project: The W&B project.
        group: Groups runs; a sweep sets it to its name.
        entity: The W&B user or team; null uses the login's default.
    """

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str = "cfl"
    group: str | None = None
    entity: str | None = None
