"""Sweeps of the real commands, where the other tests use a stand-in."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from cfl import cli

FIT = """
base:
  data: {source: synthetic, windows: 2, max_test_examples: 20, synthetic: {devices: 20, warmup_weeks: 2}}
  model.name: scratch:nano
  federated: {rounds_per_window: 1, cohort_size: 4}
  wandb.mode: disabled
grid:
  replay: [NoReplay, Unbounded]
"""
LOCALIZE = """
command: localize
base:
  data: {root: images, download: false, max_train_examples: 64, max_test_examples: 32}
  epochs_per_task: 1
  attribution.probe_size: 8
  wandb.mode: disabled
grid: {scenario: idl}
"""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CFL_CACHE_DIR", str(tmp_path / "cache"))


def sweep_twice(grid, *flags):
    """The second time must find every run finished, with the config that the grid asks for."""
    Path("study.yaml").write_text(grid)
    assert [cli.main(["sweep", "--config", "study.yaml", *flags]) for _ in range(2)] == [0, 0]
    logs = [path.read_text() for path in Path("runs/study/logs").iterdir()]
    assert {log.count("--- started") for log in logs} == {1}
    return logs


@pytest.mark.slow
def test_two_fits_at_once_share_one_warm_up():
    logs = sweep_twice(FIT, "--jobs", "2")
    assert sorted("Warming up" in log for log in logs) == [False, True]
    records = [json.loads(path.read_text()) for path in Path("runs/study").glob("*/run.json")]
    assert records[0]["data_fingerprint"] == records[1]["data_fingerprint"]


@pytest.mark.slow
def test_localize(real_data):
    Path("images").symlink_to(real_data)
    sweep_twice(LOCALIZE)
    assert json.loads(Path("runs/study/scenario=idl/summary.json").read_text())["scenario"] == "idl"


@pytest.mark.slow
def test_an_array_job_on_a_real_slurm():
    scripts = Path(__file__).parents[3] / "scripts"
    if subprocess.run(["bash", scripts / "local_slurm.sh", "true"]).returncode:
        pytest.skip("needs SLURM, root and the right to make namespaces")
    assert subprocess.run([sys.executable, scripts / "check_slurm.py"]).returncode == 0
