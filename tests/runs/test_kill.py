import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import cfl
from tests.toy import SMALL_TEXT_RUN, assert_same_results, flags


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param({"federated.server_optimizer": "Adam"}, id="adam"),
        pytest.param({"attribution.by_device": True}, id="by device", marks=pytest.mark.slow),
    ],
)
def test_kill_9_at_20_random_moments_changes_nothing(tmp_path, keys):
    keys = SMALL_TEXT_RUN | keys | {"federated.rounds_per_window": 20, "checkpoint.every_seconds": 0}
    keys |= {"attribution.enabled": True, "attribution.probe_size": 16, "regularizer": "ModelRegularizer"}
    command = [sys.executable, str(Path(__file__).with_name("killed.py")), str(tmp_path), "20", *flags(keys)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    resumed_from, statuses = zip(*json.loads((tmp_path / "attempts.json").read_text()), strict=True)
    assert statuses == (-signal.SIGKILL,) * 20
    assert len(set(resumed_from)) >= 3
    assert_same_results(cfl.load_run(tmp_path / "killed"), cfl.load_run(tmp_path / "whole"))
