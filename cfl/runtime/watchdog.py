"""When one rank dies, stop the others and tell them why.

A rank that waits in a collective cannot notice a dead peer on every back end. So a thread on each rank
watches the key-value store that connected the ranks, for a posted cause or a silent peer.
It is our own because Fabric only kills the processes that it started, and tells neither them nor the user why.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from cfl.errors import CflError, Interrupted
from cfl.runtime.messages import describe
from cfl.runtime.ranks import Ranks

POLL_SECONDS = 0.25
SILENCE_SECONDS = 120.0
LINGER_SECONDS = 2.0
"""How long a failing rank stays alive, so that the others can read its cause."""
PARENT = "CFL_FIRST_RANK_PID"


@contextmanager
def launched(ranks: Ranks, note_failure: Callable[[str], None]) -> Iterator[None]:
    """Launch the ranks and watch them. `note_failure` is told the cause, on the first rank."""
    if not ranks.is_rank_zero and PARENT in os.environ:
        threading.Thread(target=_follow_parent, args=(ranks.index,), daemon=True).start()
    os.environ[PARENT] = str(os.getpid())
    try:
        ranks.launch()
    finally:
        del os.environ[PARENT]
    if ranks.size == 1:
        yield
        return

    watchdog = _Watchdog(ranks, note_failure)
    try:
        yield
    except Interrupted as stop:
        if not stop.agreed:
            watchdog.fail(stop)
            raise
        watchdog.leave()
        if not ranks.is_rank_zero:
            sys.exit(0)  # the first rank's exit status speaks for the run
        raise
    except BaseException as error:
        if isinstance(error, RuntimeError) and "gloo" in str(error).lower():
            lost = CflError(f"Rank {ranks.index} lost another rank, which was killed or crashed.")
            watchdog.fail(lost, linger=False)  # Fabric is about to kill this rank too
            if ranks.is_rank_zero:
                note_failure(str(lost))
            raise lost from error
        watchdog.fail(error)
        raise
    else:
        watchdog.leave()


def _follow_parent(rank: int, parent: str | None = os.environ.get(PARENT)) -> None:
    """Exit once the rank that started this one has gone, even before the ranks have met."""
    while str(os.getppid()) == parent:
        time.sleep(POLL_SECONDS)
    _exit(rank, "rank 0 was killed or crashed")


def _exit(rank: int, cause: str) -> None:
    with suppress(OSError):
        print(f"error: rank {rank} stops because {cause}", file=sys.stderr, flush=True)
    os._exit(2)


class _Watchdog:
    def __init__(self, ranks: Ranks, note_failure: Callable[[str], None]) -> None:
        self.ranks, self.note_failure = ranks, note_failure
        shared: Any = dist.distributed_c10d._get_default_store()
        self.store = dist.PrefixStore("cfl", shared.clone())  # a connection of its own
        self.done = threading.Event()
        self.thread = threading.Thread(target=self._watch, daemon=True)
        self.thread.start()

    def fail(self, error: BaseException, linger: bool = True) -> None:
        self._stop_watching()
        with suppress(RuntimeError):
            self.store.compare_set("cause", "", f"rank {self.ranks.index} failed: {describe(error)}")
        time.sleep(LINGER_SECONDS if linger else 0)

    def leave(self) -> None:
        """End together: the second barrier keeps the store alive until no rank is watching it."""
        self.ranks.fabric.barrier()
        self._stop_watching()
        self.ranks.fabric.barrier()

    def _stop_watching(self) -> None:
        self.done.set()
        self.thread.join()

    def _watch(self) -> None:
        neighbour = (self.ranks.index + 1) % self.ranks.size
        beats, heard, cause = 0, time.monotonic(), ""
        while not cause and not self.done.wait(POLL_SECONDS):
            try:
                self.store.add(f"beats{self.ranks.index}", 1)
                if (latest := self.store.add(f"beats{neighbour}", 0)) != beats:
                    beats, heard = latest, time.monotonic()
                elif time.monotonic() - heard > SILENCE_SECONDS:
                    self.store.compare_set(
                        "cause", "", f"rank {neighbour} has been silent for {SILENCE_SECONDS:.0f} s"
                    )
                cause = self.store.get("cause").decode() if self.store.check(["cause"]) else ""
            except RuntimeError:
                cause = "rank 0 was killed or crashed"
        if cause and self.ranks.is_rank_zero:
            self.note_failure(cause)
            time.sleep(2 * POLL_SECONDS)
        if cause and not self.done.is_set():
            _exit(self.ranks.index, cause)
