"""Hooks into the federated loop. Callbacks observe; they cannot steer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from cfl.engines.jobs import DeviceJob, Round
from cfl.runtime.stateful import Stateful


class StateView:
    """A run's progress and losses, without the parts that steer it."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def __getattr__(self, name: str) -> Any:
        if name not in ("window", "rounds", "losses", "validation", "draws_by_number", "state_dict"):
            raise AttributeError(f"A callback cannot reach run.state.{name}.")
        return getattr(self._state, name)


@dataclass
class LiveRun:
    """What a callback sees. The types are loose so that `--help` need not load torch."""

    config: Any
    data: Any
    model: Any
    weights: Any
    state: Any
    ranks: Any
    folder: Any
    serving: Callable[[], AbstractContextManager[None]]
    """Gives the model the weights that are evaluated and saved, for a while."""
    summary: dict[str, Any] = field(default_factory=dict)


class Callback(Stateful):
    """Override the hooks that you need. They run on every rank: write only where `run.ranks.is_rank_zero`."""

    def on_fit_start(self, run: LiveRun) -> None:
        """The run is about to train. A resumed run calls this too, after `load_state_dict`."""

    def on_window_start(self, run: LiveRun, window: int) -> None:
        """The first round of `window` is next."""

    def on_round_start(self, run: LiveRun, jobs: Sequence[DeviceJob]) -> None:
        """The cohort has been sampled."""

    def on_round_end(self, run: LiveRun, round: Round) -> None:
        """The server has taken its step."""

    def on_window_end(self, run: LiveRun, window: int) -> None:
        """Checkpoint `window` has been evaluated: see `run.state.losses`."""

    def on_fit_end(self, run: LiveRun) -> None:
        """The last window has ended. `run.summary` is set, and is written once this hook returns."""

    def teardown(self, run: LiveRun, error: BaseException | None) -> None:
        """The run is over: finished, stopped by a signal, or failed."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave on the first rank."""
