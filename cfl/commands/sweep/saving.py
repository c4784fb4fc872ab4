"""From a planned grid to its sweep folder, which may hold runs already."""

from __future__ import annotations

import itertools
import json
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path

from cfl.commands.sweep.grid import Grid, PlannedRun
from cfl.config import to_yaml
from cfl.config.defaults import Keys, dotted
from cfl.errors import require
from cfl.runs.folder import RunFolder, writing_to
from cfl.runs.sweep import FORMAT_VERSION, Sweep, SweepEntry, read_sweep
from cfl.runtime import files


def arrange(path: Path, grid: Grid, planned: Sequence[PlannedRun], saved: Collection[str] = ()) -> Sweep:
    """The sweep that `planned` makes in `path`; nothing is written. Runs already there keep their indices."""
    indices: dict[str, int] = {}
    if (path / "sweep.json").exists():
        before = read_sweep(path)
        require(
            (before.name, before.command) == (grid.name, grid.command),
            f"{path} holds the {before.command} sweep {before.name}, not {grid.name}. Choose another --out_dir.",
        )
        indices = {run.name: run.index for run in before.runs}
    require(not (path / "run.json").exists(), f"{path} is the folder of one run. Choose another --out_dir.")
    fresh = itertools.count(max(indices.values(), default=-1) + 1)
    runs = []
    for run in planned:
        if run.name not in saved:
            _refuse_a_change(RunFolder(path / run.name), run)
        index = indices[run.name] if run.name in indices else next(fresh)
        runs.append(SweepEntry(index, run.name, run.name, run.overrides))
    return Sweep(path, grid.name, grid.command, sorted(runs, key=lambda run: run.index))


def save(path: Path, grid: Grid, planned: Sequence[PlannedRun], saved: Collection[str] = ()) -> Sweep:
    """Arrange the sweep and write it. Any number of processes may do so at once.

    A sweep that grows names the runs that it has `saved` before, which are then not checked or written again.
    """
    with writing_to(path):
        path.mkdir(parents=True, exist_ok=True)
        with files.locked(path / ".sweep.lock"):
            sweep = arrange(path, grid, planned, saved)
            configs = {run.name: to_yaml(run.config) for run in planned if run.name not in saved}
            for run in (run for run in sweep.runs if run.name in configs):
                _update(sweep.config_path(run), configs[run.name])
            manifest = {"format_version": FORMAT_VERSION, "name": sweep.name, "command": sweep.command}
            runs = [asdict(run) for run in sweep.runs]
            _update(path / "sweep.json", json.dumps(manifest | {"runs": runs}, indent=2, default=str) + "\n")
    return sweep


def _update(path: Path, text: str) -> None:
    if not path.exists() or path.read_bytes() != text.encode():
        files.write_text(path, text)


def _refuse_a_change(folder: RunFolder, run: PlannedRun) -> None:
    """Skipping a finished run is right only if it is the run that the grid now asks for."""
    if (folder.path / "config.yaml").exists() and (folder.has_results or folder.status() == "running"):
        changes = folder.changes(Keys(dotted(run.config), run.defaults))
        require(
            not changes,
            f"{folder.path} was run with another config:\n{changes}Choose another --out_dir, or, to use the "
            f"sweep as it was saved, give only --out_dir {folder.path.parent}.",
        )
