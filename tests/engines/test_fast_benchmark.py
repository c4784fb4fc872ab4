"""The speed benchmark's contenders do the same work. Nothing here asserts a time."""

from dataclasses import replace

import pytest
import torch

from benchmarks.speed import contenders, launches, tricks
from benchmarks.speed.measure import Meter, limit, race
from benchmarks.speed.workload import Workload
from tests.engines.fast_cases import distance

SMALL = Workload(layers=2, width=8, heads=2, devices=4, vocab_size=50, dtype=torch.float64)


def test_the_stock_loop_and_every_ablation_compute_the_fast_engines_update():
    expected = contenders.train("fast", SMALL, Meter("cpu"))
    assert distance(contenders.stock_loop(SMALL, Meter("cpu")), expected) < 1e-9
    for trick in tricks.WITHOUT:
        assert distance(tricks.train_without(trick, SMALL, Meter("cpu")), expected) < 1e-9


def test_the_limit_counts_real_and_masked_tokens():
    batches = [batch for job in SMALL.jobs for batch in contenders.batches(SMALL, job)]
    tokens = sum(int(batch["attention_mask"].sum()) for batch in batches)
    masked = sum(int((batch["labels"] >= 0).sum()) for batch in batches)
    assert SMALL.needed_flops() == 6 * (tokens * 14 * 64 + masked * (11 * 64 + 400))


def test_on_an_accelerator_more_devices_take_hardly_more_launches():
    few = replace(SMALL, devices=10, median_examples=1, layers=1, dropout=0.1, clip_norm=1.0)
    many = replace(few, devices=50)
    assert all(len(job.steps) == 1 for job in many.jobs)
    assert launches.fast_launches(many, 1000) < 1.1 * launches.fast_launches(few, 1000)
    assert launches.reference_launches(many) == 5 * launches.reference_launches(few)


def other_update(workload, meter):
    return 1.5 * contenders.stock_loop(workload, meter)


@pytest.mark.slow
def test_a_race_shows_a_contender_that_computes_something_else():
    entries = {"stock": (contenders.stock_loop, 2), "limit": (limit, 1), "other": (other_update, 1)}
    results = race(SMALL, entries)
    assert [len(result.meters) for result in results.values()] == [2, 1, 1]
    assert [result.difference for result in results.values()] == [0, 0, pytest.approx(0.5)]
