import pytest
import torch

import cfl
from cfl.runtime import accelerator
from tests.commands.localize import test_localize
from tests.commands.localize.idx_files import write_images
from tests.toy import toy_fit


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path, caplog):
    for name in (*accelerator.GRANTS, "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(accelerator, "DRIVER", tmp_path / "driver")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "Abacus", "avx2": True})
    caplog.set_level("INFO", "cfl")


def fit(tmp_path, **fabric):
    return toy_fit(tmp_path / "run", [[1, 1]], fabric=fabric)[0]


def hardware(precision):
    threads = torch.get_num_threads()
    return {"accelerator": "cpu", "name": "Abacus", "ranks": 1, "threads": threads, "precision": precision}


def test_a_run_prints_and_records_its_hardware(tmp_path, caplog):
    assert fit(tmp_path, accelerator="auto", precision=64).record["hardware"] == hardware("64-true")
    assert f"Hardware: Abacus (cpu), 1 rank of {torch.get_num_threads()} thread" in caplog.text
    assert "GPU" not in caplog.text and "trains on the CPU" not in caplog.text


def test_localize_does_too_and_misses_its_gpu(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    folder = test_localize.run(write_images(tmp_path), tmp_path / "run", accelerator="auto", max_tasks=2)
    assert folder.record()["hardware"] == hardware("32-true")
    assert "Hardware: Abacus" in caplog.text and "though SLURM_JOB_GPUS is 0" in caplog.text


@pytest.mark.parametrize(
    ("environment", "driver", "keys", "sign"),
    [
        ({"SLURM_GPUS_ON_NODE": "2"}, False, {}, "SLURM_GPUS_ON_NODE is 2"),
        ({"CUDA_VISIBLE_DEVICES": "0"}, False, {}, "CUDA_VISIBLE_DEVICES is 0"),
        ({}, True, {}, "this machine has an NVIDIA driver"),
        ({}, False, {"devices": "auto"}, "--fabric.devices auto"),
        ({"CUDA_VISIBLE_DEVICES": ""}, True, {}, None),
        ({"SLURM_GPUS_ON_NODE": "0"}, False, {}, None),
        ({"SLURM_GPUS_ON_NODE": "2"}, True, {"accelerator": "cpu"}, None),
    ],
)
def test_a_job_that_expects_a_gpu_says_that_it_has_none(
    tmp_path, caplog, monkeypatch, environment, driver, keys, sign
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if driver:
        accelerator.DRIVER.touch()
    fit(tmp_path, **{"accelerator": "auto"} | keys)
    assert (f"trains on the CPU, though {sign or ''}" in caplog.text) == bool(sign)


@pytest.mark.parametrize(
    ("name", "message"),
    [("cuda", "cuda finds no GPU"), ("gpu", "gpu finds no GPU"), ("mps", "float64"), ("tpu", "not tpu")],
)
def test_an_accelerator_that_cannot_run_is_refused(tmp_path, monkeypatch, name, message):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with pytest.raises(cfl.CflError, match=message):
        fit(tmp_path, accelerator=name)


@pytest.mark.parametrize("instruction", ["avx2", "avx512_bf16", "amx_bf16", "bf16"])
def test_mixed_precision_says_where_it_will_not_help(tmp_path, caplog, monkeypatch, instruction):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False, instruction: True})
    fit(tmp_path, precision="bf16-mixed")
    assert ("will not help" in caplog.text) == (instruction == "avx2")
