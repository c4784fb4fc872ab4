"""What a sweep prints about its runs."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Sequence

from cfl.commands.sweep.folder import Run, Sweep, as_ranges


def status_line(sweep: Sweep, run: Run) -> str:
    """The run's index, status and name, and under them the cause if it failed."""
    folder = sweep.folder(run)
    status = folder.status()
    line = f"{run.index:>4}  {status:<8}  {run.name}"
    if status != "failed":
        return line
    cause = "".join(c if c.isprintable() or c == "\n" else " " for c in folder.failure() or "")
    log = f"\nLog: {sweep.log_path(run)}" if sweep.log_path(run).exists() else ""
    return f"{line}\n{textwrap.indent(cause + log, ' ' * 16)}"


def totals(sweep: Sweep, runs: Sequence[Run]) -> str:
    """How many of `runs` are in each state, and which have failed."""
    statuses = [sweep.folder(run).status() for run in runs]
    counts = ", ".join(f"{count} {status}" for status, count in sorted(Counter(statuses).items()))
    failed = [run for run, status in zip(runs, statuses, strict=True) if status == "failed"]
    return f"{sweep.name} in {sweep.path}: {counts}." + (f" Failed: {as_ranges(failed)}." if failed else "")
