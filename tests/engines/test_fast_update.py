"""The fast engine computes what the reference engine does."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cfl.engines.base import LocalTraining
from cfl.engines.fast.engine import FastEngine
from cfl.engines.jobs import DeviceJob
from cfl.engines.penalties import NormPull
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

FULL = LocalTraining(0.1, clip_norm=2.0)
LOOPED, BATCHED = 0.0, 1e18


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    kind=st.sampled_from(KINDS),
    shape=st.tuples(
        st.integers(1, 3), st.integers(1, 3), st.sampled_from([3, 8, 24]), st.sampled_from([5, 90])
    ),
    vocab=st.sampled_from([8, 40, 300]),
    longest=st.sampled_from([3, 6, 30]),
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=6),
    batch=st.sampled_from([1, 3, 16]),
    epochs=st.integers(1, 2),
    clip=st.sampled_from([None, 0.5, 4.0]),
    mu=st.sampled_from([None, 0.7]),
    tied=st.booleans(),
    encoder=st.booleans(),
    budget=st.sampled_from([None, 1]),
    launch=st.sampled_from([LOOPED, 3e4, BATCHED]),
)
def test_random_shapes(
    kind, shape, vocab, longest, sizes, batch, epochs, clip, mu, tied, encoder, budget, launch
):
    module, data = model(kind, *shape, vocab, tie_word_embeddings=tied), Text(vocab=vocab, longest=longest)
    training = LocalTraining(0.02, clip)
    fast, reference = engines(module, data, training, memory_budget_mb=budget)
    jobs, anchor = cohort(sizes, batch, epochs), norm_pull(fast, mu)
    with forced_paths(launch, encoder):
        for each in (anchor, ()):
            assert_same_update(fast.train(jobs, each), reference.train(jobs, each), 1e-8)


@pytest.mark.parametrize("launch", [LOOPED, BATCHED])
@pytest.mark.parametrize("mu", [0.5, 0])
@pytest.mark.parametrize("kind", KINDS)
def test_every_tensor_gets_its_update(kind, mu, launch):
    """One norm over all weights would hide a fault in a small tensor."""
    fast, reference = engines(model(kind, size=16, inner=64), Text(), FULL)
    jobs, anchor = cohort(), norm_pull(fast, mu)
    with forced_paths(launch):
        actual = fast.weights.views(fast.train(jobs, anchor).delta)
    for name, expected in fast.weights.views(reference.train(jobs, anchor).delta).items():
        assert (actual[name] - expected).norm() < 1e-9 * expected.norm() + 1e-12, name


def test_float32_is_as_close_to_float64_as_its_precision_allows():
    exact = engines(model(), Text(), FULL)[1]
    fast, jobs, anchor = FastEngine(model(dtype=torch.float32), Text(), FULL), cohort(), norm_pull(exact)
    update = fast.train(jobs, norm_pull(fast))
    assert update.delta.dtype == torch.float32
    assert distance(update.delta, exact.train(jobs, anchor).delta) < 2e-5


def test_the_regulariser_has_no_pull_at_the_anchor_or_without_one():
    fast, reference = engines(model(), Text(), FULL)
    for anchor in ([NormPull(fast.weights.flat(), 0.5)], ()):
        assert_same_update(fast.train(cohort(), anchor), reference.train(cohort(), anchor))


@pytest.mark.parametrize("mu", [0.5, 0])
@pytest.mark.parametrize("frozen", ["embeddings", "bias", "layer.0", "weight", "^(?!.*word_embeddings)"])
def test_frozen_parameters(frozen, mu):
    module = model()
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(not re.search(frozen, name))
    fast, reference = engines(module, Text(), FULL)
    anchor = norm_pull(fast, mu)
    with forced_paths(LOOPED):
        assert_same_update(fast.train(cohort(), anchor), reference.train(cohort(), anchor))


@pytest.mark.parametrize("activation", ["relu", "gelu_new"])
def test_other_activations_and_epsilons(activation):
    fast, reference = engines(model("roberta", hidden_act=activation, layer_norm_eps=0.1), Text(), FULL)
    assert_same_update(fast.train(cohort()), reference.train(cohort()))


@pytest.mark.parametrize("kind", KINDS)
def test_evaluate_and_gradient(kind):
    fast, reference = engines(model(kind, dropout=0.2), Text(), FULL, eval_batch_size=7)
    rows = np.random.default_rng(0).integers(0, 60, 30)
    (expected, gradient), (with_gradient, actual) = reference.gradient(rows), fast.gradient(rows)
    for result in (fast.evaluate(rows), with_gradient):
        np.testing.assert_allclose(result.sums, expected.sums, rtol=1e-10)
        np.testing.assert_array_equal(result.counts, expected.counts)
    assert distance(actual, gradient) < 1e-10


def test_gradient_under_a_key_uses_its_masks():
    fast, reference = engines(model(), Text(), FULL, eval_batch_size=7)
    actual, expected = fast.gradient(np.arange(20), 5), reference.gradient(np.arange(20), 5)
    assert distance(actual[0].sums, expected[0].sums) < 1e-10 and distance(actual[1], expected[1]) < 1e-10


def test_a_hopeless_label_has_a_finite_loss():
    module = model(dtype=torch.float32)
    module.net.get_output_embeddings().bias.data[0] = 500
    fast, reference = engines(module, Text(), FULL)
    np.testing.assert_allclose(
        fast.evaluate(np.arange(9)).sums, reference.evaluate(np.arange(9)).sums, rtol=1e-6
    )


def test_each_devices_delta():
    fast, reference = engines(model(), Text(), FULL)
    assert distance(*(each_delta(engine, cohort(), norm_pull(fast)) for engine in (fast, reference))) < 1e-9


def test_nothing_to_do():
    fast, reference = engines(model(), Text(), FULL)
    update, none = fast.train([]), np.zeros(0, np.int64)
    assert not update.delta.any() and update.total_weight == 0 and update.loss_sums.shape == (0,)
    assert not list(fast.deltas([]))
    assert fast.evaluate(none).sums.shape == (0,) and not fast.gradient(none)[1].any()
    jobs = [DeviceJob(9, 1.0, 0, []), *cohort()]
    assert_same_update(fast.train(jobs), reference.train(jobs))


def test_results_follow_the_weights_and_nothing_else():
    module, data, jobs = model(dropout=0.1, dtype=torch.float32), Text(), cohort()
    used = FastEngine(module, data, FULL)
    anchor, before, generator = norm_pull(used), used.weights.flat(), torch.get_rng_state()
    used.train(cohort((30, 20, 9, 9, 9, 9), seed=4), [NormPull(before * torch.nan, 1)])
    used.gradient(np.arange(60))
    assert torch.equal(used.weights.flat(), before) and torch.equal(torch.get_rng_state(), generator)
    assert all(parameter.grad is None for parameter in module.parameters())

    used.weights.load(before * 0.9)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        again = used.train(jobs, anchor)
    fresh = FastEngine(module, data, FULL).train(jobs, anchor)
    assert torch.equal(again.delta, fresh.delta) and (again.loss_sums == fresh.loss_sums).all()


@pytest.mark.parametrize("launch", [LOOPED, BATCHED])
@pytest.mark.parametrize("training", [FULL, LocalTraining(0.1)])
@pytest.mark.parametrize("size", [1, 9])
def test_a_non_finite_device_spoils_only_its_own_loss(size, training, launch):
    module, data = model(), Text(rows=61, longest=6)
    longer = Text(rows=61, longest=30).table
    module.net.bert.embeddings.position_embeddings.weight.data[6:] = torch.nan
    bad = longer.tokens[longer.offsets[np.diff(longer.offsets).argmax()] :][:9]
    offsets = np.append(data.table.offsets[:61], data.table.offsets[60] + len(bad))
    tokens = np.append(data.table.tokens[: offsets[60]], bad)
    data.table = type(longer)(**vars(data.table) | {"tokens": tokens, "offsets": offsets})
    jobs = cohort((1, 9, size, 2, 14, 1))
    jobs[2].steps[0].rows[0] = 60  # the only row that reaches position 6
    fast, reference = engines(module, data, training)
    with forced_paths(launch):
        sums = fast.train(jobs).loss_sums
    assert np.isfinite(sums).tolist() == [True, True, False, True, True, True]
    np.testing.assert_allclose(sums, reference.train(jobs).loss_sums, rtol=1e-9)
