"""Turn SIGTERM, SIGINT and SIGUSR1 into a request to checkpoint and stop."""

from __future__ import annotations

import signal
import threading
from types import FrameType
from typing import Any

from cfl.errors import Interrupted

SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


class StopRequest:
    """While entered, notes a stop signal in `signal_number` for the loop to act on.

    Until `deferring` is set there is nothing to save, so a signal raises `Interrupted` at once.
    So does a second Ctrl-C.
    """

    def __init__(self, deferring: bool = True) -> None:
        self.deferring = deferring
        self.signal_number = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> StopRequest:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if not self.deferring or number == self.signal_number == signal.SIGINT:
            raise stopped(number, "without a new checkpoint", agreed=False)
        self.signal_number = number


def stopped(signal_number: int, where: str, agreed: bool = True) -> Interrupted:
    """The error that ends a run which was asked to stop."""
    name = signal.Signals(signal_number).name
    return Interrupted(signal_number, f"Stopped by {name} {where}. Run the same command to continue.", agreed)
