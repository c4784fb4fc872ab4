"""How release 0.1.0 (commit aa07a97) wrote stopped_localize/. It is kept as a record: never write that again.

With this folder copied into a checkout of the release: `python -m tests.released.narrow_localize`.

The CNN's checkpoint would take megabytes, so the run is made, and continued, with narrow layers in their place.
It stops within task 3, and so holds task 2's attribution, finished, and task 3's, half done.
"""

import itertools
import json
import os
import shutil
import signal
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

from torch import nn

import cfl
from cfl.cli import main
from cfl.models.cnn import CNN
from tests.released import commands

FOLDER = Path(__file__).with_name("stopped_localize")
COMMAND = [*commands.LOCALIZE, "--max_tasks", "3", "--lr", "0.01", "--out_dir", "run"]
STEPS, STOP_AFTER = 18, 14


@contextmanager
def narrow_cnn(stop_after=None):
    """Gives the list of the training steps that are taken meanwhile."""
    build, step, taken = CNN.__init__, CNN.training_step, []

    def narrowed(self, *arguments, **keywords):
        build(self, *arguments, **keywords)
        self.conv1, self.conv2 = (nn.Conv2d(*each, 3, 2, 1) for each in itertools.pairwise((1, 4, 2)))
        self.dense1, self.dense2 = nn.Linear(7 * 7 * 2, 8), nn.Linear(8, 32)

    def counted(self, batch, index):
        taken.append(index)
        if len(taken) == stop_after:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, batch, index)

    with patch.object(CNN, "__init__", narrowed), patch.object(CNN, "training_step", counted):
        yield taken


def ending():
    run = cfl.load_run("run")
    shares = run.table("attribution").set_index(["probe", "trained_on", "parameter"]).contribution
    return {
        "losses": run.loss_matrix.to_numpy().tolist(),
        "shares": {" ".join(map(str, key)): share for key, share in shares.items()},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        commands.write_images(Path("images"))
        with narrow_cnn(STOP_AFTER):
            assert main(COMMAND) == 128 + signal.SIGTERM
        shutil.copytree("run", FOLDER / "run", ignore=shutil.ignore_patterns("*.lock"))
        with narrow_cnn() as taken:
            assert main(COMMAND) == 0 and len(taken) == STEPS - STOP_AFTER
        (FOLDER / "ending.json").write_text(json.dumps(ending(), indent=1) + "\n")
