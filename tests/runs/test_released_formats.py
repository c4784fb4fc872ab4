"""Folders that a release wrote must open in every later one. Never regenerate those under formats/."""

import shutil
from pathlib import Path

import pytest

import cfl
from cfl.cli import main
from tests.runs.test_resume import Disturb
from tests.toy import toy_fit

FORMATS = sorted(Path(__file__).with_name("formats").iterdir())
RUN = {
    "train": [[2, 2, 2], [3, 0, 1]],
    "replay": {"class_path": "ApproximateUniform", "size": 2},
    "regularizer": "ModelRegularizer",
    "attribution": {"enabled": True, "tolerance": 0.002},
    "federated": {"rounds_per_window": 2, "server_optimizer": {"class_path": "Adam", "lr": 0.5}},
}


@pytest.mark.parametrize("stored", FORMATS, ids=lambda path: path.name)
def test_a_stored_checkpoint_continues_to_the_stored_result(tmp_path, stored):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    finished = cfl.load_run(tmp_path / "finished")
    resumed, rounds = toy_fit(tmp_path / "stopped", **RUN, callbacks=[Disturb()])
    assert [round.index for round in rounds] == [4, 5, 6]
    assert resumed.loss_matrix.values == pytest.approx(finished.loss_matrix.values)
    assert resumed.table("attribution").contribution.values == pytest.approx(
        finished.table("attribution").contribution.values
    )
    assert main(["report", str(finished.path), "--out_dir", str(tmp_path / "report")]) == 0
