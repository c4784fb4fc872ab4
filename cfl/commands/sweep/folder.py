"""The sweep folder: `sweep.json`, a resolved config and a log for each run, and the run folders.

Runs start from the configs saved here, so editing a base file does not change a job that is in the queue.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from cfl.commands.sweep.grid import SCHEMAS, Grid, PlannedRun
from cfl.config.defaults import Keys, dotted
from cfl.errors import CflError, require
from cfl.runs.folder import RunFolder
from cfl.runtime import files

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Run:
    """One entry of `sweep.json`."""

    index: int
    name: str
    folder: str
    overrides: dict[str, Any]


@dataclass(frozen=True)
class Sweep:
    """A sweep folder and its runs, by rising index."""

    path: Path
    name: str
    command: str
    runs: list[Run]

    def folder(self, run: Run) -> RunFolder:
        return RunFolder(self.path / run.folder)

    def config_path(self, run: Run) -> Path:
        return self.path / "configs" / f"{run.name}.yaml"

    def log_path(self, run: Run) -> Path:
        return self.path / "logs" / f"{run.name}.log"

    def select(self, indices: str | None) -> list[Run]:
        """The runs in a list such as `3` or `0-22,30`; all of them for None."""
        if indices is None:
            return self.runs
        chosen: set[int] = set()
        known = {run.index for run in self.runs}
        for part in indices.split(","):
            match = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", part)
            if match is None:
                raise CflError(f"--index must be like 3 or 0-22,30, not {indices!r}.")
            low, high = int(match[1]), int(match[2] or match[1])
            require(
                low <= high and {low, high} <= known,
                f"--index {part.strip()} is not in the sweep, whose indices are {as_ranges(self.runs)}.",
            )
            chosen |= {index for index in known if low <= index <= high}
        return [run for run in self.runs if run.index in chosen]


def as_ranges(runs: Sequence[Run]) -> str:
    """The runs' indices as `--index` and `sbatch --array` take them: `0-3,7`."""
    groups = itertools.groupby(enumerate(run.index for run in runs), lambda pair: pair[1] - pair[0])
    spans = [[index for _, index in group] for _, group in groups]
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def read_sweep(path: Path) -> Sweep:
    """The sweep that was saved in `path`."""
    manifest = path / "sweep.json"
    require(manifest.is_file(), f"{path} holds no sweep.json. Check --out_dir, or give a grid with --config.")
    try:
        saved = json.loads(manifest.read_bytes())
        newer = saved["format_version"] > FORMAT_VERSION
        require(not newer, f"{manifest} was written by a newer cfl. Upgrade cfl.")
        runs = [Run(int(run["index"]), run["name"], run["folder"], run["overrides"]) for run in saved["runs"]]
        if saved["command"] not in SCHEMAS:
            raise ValueError(f"unknown command {saved['command']!r}")
        return Sweep(path, saved["name"], saved["command"], runs)
    except CflError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CflError(
            f"{manifest} is damaged ({error!r}). Delete it and give the grid with --config; the runs are kept."
        ) from error


def arrange(path: Path, grid: Grid, planned: Sequence[PlannedRun]) -> Sweep:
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
        _refuse_a_change(RunFolder(path / run.name), run)
        index = indices[run.name] if run.name in indices else next(fresh)
        runs.append(Run(index, run.name, run.name, run.overrides))
    return Sweep(path, grid.name, grid.command, sorted(runs, key=lambda run: run.index))


def save(path: Path, grid: Grid, planned: Sequence[PlannedRun]) -> Sweep:
    """Arrange the sweep and write it. Any number of processes may do so at once."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        with FileLock(path / ".sweep.lock"):
            sweep = arrange(path, grid, planned)
            configs = {run.name: config_text(run) for run in planned}
            for run in sweep.runs:
                _update(sweep.config_path(run), configs[run.name])
            manifest = {"format_version": FORMAT_VERSION, "name": sweep.name, "command": sweep.command}
            runs = [asdict(run) for run in sweep.runs]
            _update(path / "sweep.json", json.dumps(manifest | {"runs": runs}, indent=2, default=str) + "\n")
    except OSError as error:
        raise CflError(f"Cannot write to --out_dir {path}: {error.strerror}. Choose another.") from error
    return sweep


def config_text(run: PlannedRun) -> str:
    return yaml.safe_dump(run.config, sort_keys=False, allow_unicode=True)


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
