"""Damage to any one file of the cache or of a checkpoint changes no result."""

import random
import shutil
from pathlib import Path

import pytest

import cfl
from cfl.data.text import store_table
from tests.data.samples import as_csv, as_table, prepared, read, sample, save
from tests.toy import assert_same_results


class StopOnce(cfl.Callback):
    armed = False

    def on_round_end(self, run, round):
        if StopOnce.armed and round.index == 4:
            StopOnce.armed = False
            raise RuntimeError("stopped")


def fit(source, out_dir):
    data = {"source": str(source), "windows": 2}
    keys = {"model.name": "scratch:nano", "warmup.epochs": 1, "wandb.mode": "disabled", "out_dir": out_dir}
    keys["checkpoint.every_seconds"] = 0
    federated = {"rounds_per_window": 2, "cohort_size": 3}
    return cfl.fit({"data": data, "federated": federated, **keys}, callbacks=[StopOnce()], quiet=True)


def stopped(source, out_dir):
    StopOnce.armed = True
    with pytest.raises(RuntimeError, match="stopped"):
        fit(source, out_dir)


def flip(content, draw):
    at = draw.randrange(len(content))
    return content[:at] + bytes([content[at] ^ 1 << draw.randrange(8)]) + content[at + 1 :]


DAMAGE = [
    flip,
    lambda content, draw: content[: draw.randrange(len(content))],
    lambda content, draw: content[: len(content) // 2].ljust(len(content), b"\0"),
]


@pytest.mark.parametrize("repeats", [1, pytest.param(9, marks=pytest.mark.slow)])
def test_any_damaged_file_gives_the_right_result(tmp_path, monkeypatch, repeats):
    monkeypatch.setenv("CFL_CACHE_DIR", str(tmp_path / "cache"))
    source, draw = save(tmp_path / "rows.csv", as_csv(sample(80))), random.Random(repeats)
    expected = fit(source, tmp_path / "clean")
    stopped(source, tmp_path / "stopped")
    cache = sorted(tmp_path.glob("cache/*/*/*"))
    checkpoints = [
        tmp_path / "run/checkpoints" / path.name for path in tmp_path.glob("stopped/checkpoints/*")
    ]
    assert {path.parts[-3] for path in cache} == {"rows", "tokens", "warmup"} and len(checkpoints) == 2
    for number, path in enumerate((cache + checkpoints) * repeats):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        if path in checkpoints:
            shutil.copytree(tmp_path / "stopped", tmp_path / "run")
        damage = DAMAGE[(number + number // len(cache + checkpoints)) % 3]
        sound = path.read_bytes()
        save(path.with_name("new"), damage(sound, draw)).replace(path)  # earlier runs still map it
        if repeats == 1 and path.parts[-3] in ("rows", "tokens") and path.name != "tokens.npy":
            prepared(source, windows=2)  # quicker than a run
            assert path.read_bytes() == sound
        else:
            assert_same_results(fit(source, tmp_path / "run"), expected)


def test_a_damaged_copy_of_a_table_is_refused_until_the_table_is_given_again():
    table = as_table(sample(30, seed=5))
    path = Path(store_table(table))
    expected = read(path)[0]
    path.write_bytes(flip(path.read_bytes(), random.Random(0)))
    with pytest.raises(cfl.CflError, match="Hand that table to cfl again"):
        read(path)
    assert read(store_table(table))[0] == expected


@pytest.mark.parametrize("out_dir", ["run", None])
def test_a_run_continues_after_its_source_has_moved(tmp_path, monkeypatch, out_dir):
    monkeypatch.chdir(tmp_path)
    source = save(tmp_path / "rows.csv", as_csv(sample(80)))
    expected = fit(source, "clean")
    stopped(source, out_dir)
    (folder,) = (path.parent for path in tmp_path.rglob("checkpoints"))
    other = save(tmp_path / "other.csv", as_csv(sample(80, seed=1)))
    if out_dir:
        with pytest.raises(cfl.CflError, match="The data has changed"):
            fit(other, out_dir)
    else:
        assert fit(other, None).path.resolve() != folder
    run = fit(moved := source.rename(tmp_path / "moved.csv"), out_dir)
    assert run.path.resolve() == folder and run.keys["data.source"] == str(moved)
    assert_same_results(run, expected)
