"""Folders that a release wrote must open in every later one. Never regenerate those under formats/."""

import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest

import cfl
from cfl.cli import main
from tests.released import plugins

FORMATS = sorted(Path(__file__).with_name("formats").iterdir())
RUN = {
    "data": {"class_path": "tests.toy.ToyData", "train": [[2, 2, 2], [3, 0, 1]], "test": 1, "targets": None},
    "model": "tests.toy.Mean",
    "replay": {"class_path": "ApproximateUniform", "size": 2},
    "regularizer": "ModelRegularizer",
    "attribution": {"enabled": True, "tolerance": 0.002},
    "federated": {
        "rounds_per_window": 2,
        "client_lr": 0.5,
        "client_clip_norm": None,
        "server_optimizer": {"class_path": "Adam", "lr": 0.5},
    },
    "fabric": {"precision": "64-true", "accelerator": "cpu"},
    "wandb": {"mode": "disabled"},
}


@pytest.fixture
def continued(tmp_path, monkeypatch, request):
    """The stored pair, with the stopped run continued, and the rounds which that took."""

    def place(module, name, base, **methods):
        """A class at a path that the stored configs name, whatever is there today."""
        made = type(name, (base,), {"__module__": module.__name__, **methods})
        setattr(module, name, made)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        return made

    toy, resume, rounds = ModuleType("tests.toy"), ModuleType("tests.runs.test_resume"), []
    place(toy, "ToyData", plugins.ToyData)
    place(toy, "Mean", plugins.Mean)
    recorder = place(
        toy, "Recorder", cfl.Callback, on_round_end=lambda _, run, round: rounds.append(round.index)
    )
    callbacks = [recorder(), place(resume, "Disturb", cfl.Callback)()]
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    resumed = cfl.fit(RUN, out_dir=tmp_path / "stopped", callbacks=callbacks)
    return resumed, cfl.load_run(tmp_path / "finished"), rounds


each_format = pytest.mark.parametrize("continued", FORMATS, ids=lambda path: path.name, indirect=True)


@each_format
def test_a_stored_checkpoint_continues(tmp_path, continued):
    _, finished, rounds = continued
    assert rounds == [4, 5, 6]
    assert main(["report", str(finished.path), "--out_dir", str(tmp_path / "report")]) == 0


@each_format
def test_a_stored_checkpoint_ends_at_the_stored_result(continued):
    resumed, finished, _ = continued
    assert resumed.loss_matrix.values == pytest.approx(finished.loss_matrix.values)
    assert resumed.table("attribution").contribution.values == pytest.approx(
        finished.table("attribution").contribution.values
    )
