"""Dropout in the fast engine: Hugging Face's model given the same masks is the oracle."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch

from cfl.engines.base import LocalTraining
from cfl.engines.fast import dropout
from cfl.engines.fast.engine import FastEngine
from cfl.engines.reference import ReferenceEngine
from tests.engines.fast_cases import KINDS, Text, assert_same_update, cohort, distance, forced_paths, model

CPU = torch.device("cpu")
TRAINING = LocalTraining(0.1, clip_norm=2.0)


def masks(key, rows, length, site, rate, width):
    """[row, position, width], one token at a time."""
    tokens = np.array(list(itertools.product(map(int, rows), range(length))), np.uint64)
    seeds = dropout.token_seeds(np.full(len(tokens), key, np.uint64), tokens[:, 0], tokens[:, 1], CPU)
    return dropout.masks(seeds, site, rate, width, torch.float64).view(len(rows), length, width)


class Scripted(Text):
    """Stands in for torch's dropout, numbering the places in the order in which the model reaches them."""

    def batch(self, rows, key):
        self.rows, self.key, self.site = self.table.identities[rows], key, 0
        return super().batch(rows, key)

    def dropout(self, x, p, training, inplace=False):
        if not training:  # the task tries out its model once
            return x
        if x.dim() == 3:
            factors = masks(self.key, self.rows, x.shape[1], self.site, p, x.shape[2])
            self.site += 1
        else:
            _, heads, length, _ = x.shape
            factors = torch.stack(
                [masks(self.key, self.rows, length, self.site + h, p, length) for h in range(heads)], 1
            )
            self.site += heads
        return x * factors


@pytest.mark.parametrize("launch", [0.0, 1e18])
@pytest.mark.parametrize("kind", KINDS)
def test_the_update_is_the_stock_models_under_the_same_masks(kind, launch):
    module, data = model(kind, dropout=0.2), Scripted()
    module.net.set_attn_implementation("eager")
    fast, reference = (
        FastEngine(module, Text(), TRAINING, last_attention=2),
        ReferenceEngine(module, data, TRAINING),
    )
    with mock.patch("torch.nn.functional.dropout", data.dropout):
        update, gradient = reference.train(cohort()), reference.gradient(np.arange(20), 5, training=True)[1]
    with forced_paths(launch):
        assert_same_update(fast.train(cohort()), update)
        assert distance(fast.gradient(np.arange(20), 5, training=True)[1], gradient) < 1e-9
    assert distance(FastEngine(model(kind), Text(), TRAINING).train(cohort()).delta, update.delta) > 0.1


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-5)])
def test_a_device_trains_the_same_whatever_it_is_packed_with(dtype, tolerance):
    engine, jobs = FastEngine(model(dropout=0.1, dtype=dtype), Text(), TRAINING), cohort()
    together = engine.train(jobs)
    for ranks in (2, 3, len(jobs)):
        parts = [engine.train(jobs[rank::ranks]) for rank in range(ranks)]
        assert distance(sum(part.delta for part in parts), together.delta) < tolerance
        np.testing.assert_allclose(parts[0].loss_sums, together.loss_sums[::ranks], rtol=tolerance)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_are_unbiased_and_uncorrelated(rate):
    def draw(key=1, rows=range(100), site=0):
        return masks(key, rows, 20, site, rate, 64).numpy()

    first = draw()
    assert set(np.unique(first)) == {0, 1 / (1 - rate)}
    assert abs((first == 0).mean() - rate) < 0.006  # four standard errors
    assert np.abs((first == 0).mean((0, 1)) - rate).max() < 0.045
    shifted = [np.roll(first, 1, axis) for axis in range(3)]
    for other in (draw(key=2), draw(rows=range(100, 200)), draw(site=1), draw(site=2), *shifted):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.012


def test_a_rate_of_one_drops_everything():
    assert not masks(1, [0], 3, 0, 1.0, 8).any()
