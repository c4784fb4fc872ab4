"""How release 0.1.0 (commit aa07a97) wrote stored/. It is kept as a record: never write stored/ again.

With this folder copied into a checkout of the release: `python -m tests.released.make_stored`.

The CNN's weights take 0.45 MB and its checkpoint at least three times that. So the `localize` run is stored
without `model/` and `attribution_elements.safetensors`, and narrow_localize.py writes a stopped one.
"""

import os
import shutil
import signal
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import cfl
from cfl.cli import main
from tests.released import commands
from tests.released.golden import results, write_json
from tests.released.plugins import STOP_AFTER_ROUND


def finish(command):
    assert main(command) == 0


def stop(command):
    """Round 3 is the first of window 2's two."""
    with patch.dict(os.environ, {STOP_AFTER_ROUND: "3"}):
        assert main(command) == 128 + signal.SIGTERM


def write_runs():
    Path("grid.yaml").write_text(commands.GRID)
    commands.write_images(Path("images"))
    finish(commands.FINISHED)
    stop(commands.STOPPED)
    stop(commands.UNNAMED)
    finish([*commands.SWEEP, "--index", "0"])
    stop([*commands.SWEEP, "--index", "1"])
    finish(commands.LOCALIZE)


def endings():
    """Finish every run, and return the results of all."""
    for command in (commands.STOPPED, commands.UNNAMED, commands.SWEEP):
        finish(command)
    runs = {str(path.parent): cfl.load_run(path.parent) for path in sorted(Path().rglob("summary.json"))}
    return {
        name: {"losses": run.loss_matrix.to_numpy().tolist()} if "localize" in name else results(run)
        for name, run in runs.items()
    }


if __name__ == "__main__":
    assert not commands.STORED.exists()
    os.environ["PYTHONPATH"] = str(commands.REPOSITORY)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_runs()
        left_out = shutil.ignore_patterns(
            "images", "*.lock", "logs", "after-task-*", "attribution_elements.*"
        )
        shutil.copytree(".", commands.STORED, ignore=left_out)
        write_json(commands.STORED / "endings.json", endings())
