import math
import pickle
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import cfl
from cfl.runs.checkpoint import Checkpoints


def test_a_nested_state_comes_back_as_it_was(tmp_path):
    shared = torch.arange(6, dtype=torch.bfloat16).view(2, 3)
    state = {
        (1, 2): [shared, shared.T],
        3: (None, True, 0.1, math.inf, "é"),
        "rows": np.zeros((0, 2), np.int64),
    }
    Checkpoints(tmp_path).save(1, state | {"step": torch.tensor(2.0)})
    back = Checkpoints(tmp_path).load()
    assert torch.equal(back[1, 2][1], shared.T) and back[1, 2][0].dtype == torch.bfloat16
    assert back[3] == state[3] and back["step"].shape == ()
    assert (back["rows"].shape, back["rows"].dtype) == ((0, 2), np.int64)
    with pytest.raises(cfl.CflError, match="cannot hold a PosixPath"):
        Checkpoints(tmp_path).save(2, [Path("a")])


@pytest.mark.parametrize(
    "damage",
    [
        lambda raw: raw[:-9],
        lambda raw: b"",
        lambda raw: raw[:-1] + b"?",
        lambda raw: pickle.dumps({"step": 9}),
    ],
    ids=["truncated", "empty", "one byte changed", "a pickle"],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, damage, caplog):
    checkpoints = Checkpoints(tmp_path)
    for step in range(1, 6):
        checkpoints.save(step, {"step": step, "weights": torch.ones(50)})
    _, latest = sorted(checkpoints.folder.iterdir())
    latest.write_bytes(damage(latest.read_bytes()))
    assert checkpoints.load()["step"] == 4
    assert f"{latest.name} is damaged" in caplog.text


def test_a_write_that_runs_out_of_space_keeps_the_last_checkpoint(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(1, {"step": 1})
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(cfl.CflError, match="Free some space"):
            checkpoints.save(2, {"weights": torch.ones(1 << 20)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert checkpoints.load() == {"step": 1}
    assert len(list(checkpoints.folder.iterdir())) == 1
