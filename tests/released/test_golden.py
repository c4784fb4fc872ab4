"""The same config gives the same numbers, beyond rounding. golden.py says how to record them again."""

import json

import numpy as np
import pytest

import cfl
from tests.released import golden


@pytest.mark.parametrize("name", golden.CONFIGS)
def test_a_run_gives_its_golden_losses_and_shares(tmp_path, name):
    config = golden.CONFIGS[name]
    tolerance = 1e-7 if config["fabric.precision"] == "64-true" else 2e-5
    found = golden.results(cfl.fit(config, out_dir=tmp_path, quiet=True))
    expected = json.loads(golden.LOSSES.read_text())[name]
    assert found.keys() == expected.keys()
    for key in ("losses", "train"):
        np.testing.assert_allclose(found.pop(key), expected.pop(key), rtol=0, atol=tolerance, err_msg=key)
    for key, shares in expected.items():
        assert found[key] == pytest.approx(shares, abs=tolerance), key


@pytest.mark.parametrize("name", golden.DATA_CONFIGS)
def test_test_masks_and_fingerprints_are_the_releases(tmp_path, name):
    assert golden.data_facts(name, tmp_path) == json.loads(golden.DATA.read_text())[name]
