"""Mixed precision in the fast engine, on the CPU and, where there is one, on a GPU."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from cfl.engines.base import LocalTraining
from cfl.engines.fast.engine import FastEngine
from cfl.engines.fast.network import Network
from tests.engines.fast_cases import (
    KINDS,
    Text,
    assert_same_update,
    cohort,
    distance,
    each_delta,
    engines,
    forced_paths,
    model,
    norm_pull,
)

PLAIN = LocalTraining(0.01, clip_norm=2.0)
HALF = replace(PLAIN, autocast=torch.float16, loss_scale=1024.0)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def engine(training, device="cpu", dropout=0.1):
    return FastEngine(model(dropout=dropout, dtype=torch.float32).to(device), Text(), training)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("launch", [0.0, 1e18])
@pytest.mark.parametrize("mu", [0.0, 0.5])
@pytest.mark.parametrize(
    ("dtype", "scale", "tolerance"), [(torch.bfloat16, 1, 0.03), (torch.float16, 1024, 0.004)]
)
def test_the_update_is_near_float32s(dtype, scale, tolerance, mu, launch, device):
    training = PLAIN
    exact, mixed = (
        engine(training, device),
        engine(replace(training, autocast=dtype, loss_scale=scale), device),
    )
    anchor = norm_pull(exact, mu)
    with forced_paths(launch):
        expected, actual = exact.train(cohort(), anchor), mixed.train(cohort(), anchor)
    assert_same_update(actual, expected, tolerance)
    assert distance(actual.delta, expected.delta) > tolerance / 100  # the products really were rounded


def test_evaluation_stays_in_float32():
    mixed, exact = engine(replace(PLAIN, autocast=torch.bfloat16)), engine(PLAIN)
    actual, expected = mixed.gradient(np.arange(20)), exact.gradient(np.arange(20))
    assert (actual[0].sums == expected[0].sums).all() and torch.equal(actual[1], expected[1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("clip", [None, 2.0])
def test_a_scale_that_overflows_float16_is_halved_until_it_fits(clip, device):
    training = replace(HALF, loss_scale=2.0**22, clip_norm=clip)
    with mock.patch.object(Network, "train", autospec=True, side_effect=Network.train) as passes:
        update = engine(training, device).train(cohort((3, 3)))
    assert passes.call_count > 3
    assert_same_update(update, engine(replace(PLAIN, clip_norm=clip), device).train(cohort((3, 3))), 0.004)


def injected(overflows):
    """Make the first device of a group overflow while its scale is above `overflows`. Record the scales."""
    train, seen = Network.train, []

    def spoiled(self, batch, layers, chunk, teachers, scales):
        seen.append((scales * torch.from_numpy(batch.scored.segments.sizes)).round().tolist())
        if seen[-1][0] > overflows:
            scales = torch.cat([scales[:1] * torch.inf, scales[1:]])
        return train(self, batch, layers, chunk, teachers, scales)

    return mock.patch.object(Network, "train", spoiled), seen


def test_one_devices_overflow_changes_no_others_result():
    half, jobs = engine(HALF), cohort((12, 8, 8))
    calm = each_delta(half, jobs)
    patch, seen = injected(256)
    with patch:
        stormy = each_delta(half, jobs)
    assert seen == [[1024] * 3, [512, 1024, 1024], [256, 1024, 1024], [256, 1024, 1024], [256]]
    np.testing.assert_array_equal(stormy[1:], calm[1:])
    assert distance(stormy[0], calm[0]) < 0.004


def test_a_device_that_overflows_unscaled_is_reported():
    patch, seen = injected(0)
    with patch:
        update = engine(replace(HALF, loss_scale=4.0)).train(cohort((4, 1, 1)))
    assert [scales[0] for scales in seen] == [4, 2, 1]
    assert np.isfinite(update.loss_sums).tolist() == [False, True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mu", [0.0, 0.5])
def test_a_gpu_computes_the_reference_update(kind, mu):
    fast, reference = engines(model(kind).cuda(), Text(), PLAIN)
    jobs, anchor = cohort(), norm_pull(fast, mu)
    assert_same_update(fast.train(jobs, anchor), reference.train(jobs, anchor))
    assert distance(each_delta(fast, jobs, anchor), each_delta(reference, jobs, anchor)) < 1e-8
    assert distance(fast.gradient(np.arange(20))[1], reference.gradient(np.arange(20))[1]) < 1e-9


@pytest.mark.gpu
def test_a_gpu_repeats_itself_and_draws_the_cpus_dropout():
    on_gpu, jobs = engine(PLAIN, "cuda"), cohort(range(1, 40))
    update = on_gpu.train(jobs)
    assert torch.equal(update.delta, on_gpu.train(jobs).delta)
    assert_same_update(update, engine(PLAIN).train(jobs), 1e-4)
