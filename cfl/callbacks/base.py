"""Hooks into the federated loop. Callbacks observe; they never steer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from cfl.engines.base import DeviceJob
    from cfl.federated.loop import Simulation


@dataclass(frozen=True)
class Round:
    """A round that has just ended."""

    window: int
    index: int
    """Its number in the whole run, from 1."""
    jobs: Sequence[DeviceJob]
    """The whole cohort, on every rank."""
    before: Tensor
    after: Tensor
    """The server's flat weights. `run.weights.views(flat)` names their parts."""
    record: dict[str, Any]
    """Its row of rounds.parquet."""


class Callback:
    """Override the hooks that you need. They run on every rank: write only where `run.ranks.is_rank_zero`."""

    def on_fit_start(self, run: Simulation) -> None:
        """The run is about to train. A resumed run calls this too, after `load_state_dict`."""

    def on_window_start(self, run: Simulation, window: int) -> None:
        """The first round of `window` is next."""

    def on_round_start(self, run: Simulation, jobs: Sequence[DeviceJob]) -> None:
        """The cohort has been sampled."""

    def on_round_end(self, run: Simulation, round: Round) -> None:
        """The server has taken its step."""

    def on_window_end(self, run: Simulation, window: int) -> None:
        """Checkpoint `window` has been evaluated: see `run.state.losses`."""

    def on_fit_end(self, run: Simulation) -> None:
        """The last window has ended. `run.summary` is set, and is written once this hook returns."""

    def teardown(self, run: Simulation, error: BaseException | None) -> None:
        """The run is over: finished, stopped by a signal, or failed."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must keep: tensors, arrays, numbers and text, in dicts and lists."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave on the first rank."""
