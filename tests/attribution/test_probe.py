import math

import numpy as np
import pytest
import torch
from torch import nn

from cfl.attribution.probe import loss_and_gradient, standard_error
from cfl.errors import CflError
from cfl.runtime.weights import Weights


@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm1d(3),
        nn.BatchNorm1d(3, affine=False),
        nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
    ],
)
def test_the_gradient_matches_finite_differences_for_running_statistics_too(norm):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv1d(2, 3, 1), norm, nn.Dropout(), nn.Flatten()).double()
    inputs, labels, weights = torch.randn(6, 2, 2).double(), torch.arange(6), Weights(module)
    original, at = weights.flat(), weights.flat() + torch.rand(sum(weights.sizes))

    def term(rows):
        return nn.functional.cross_entropy(module(inputs[rows]), labels[rows], reduction="sum")

    loss, gradient = loss_and_gradient(module, weights, at, lambda: map(term, [slice(0, 4), slice(4, 6)]))
    assert torch.equal(weights.flat(), original) and module[2].training
    assert all(parameter.grad is None for parameter in module.parameters())

    def plain(flat):
        weights.load(flat)
        return term(slice(None)).item()

    module.eval()
    assert loss == pytest.approx(plain(at))
    differences = [
        (plain(at + nudge) - plain(at - nudge)) / 2e-6 for nudge in 1e-6 * torch.eye(len(at)).double()
    ]
    assert gradient.tolist() == pytest.approx(differences, abs=1e-6)


def test_a_criterions_class_weights_do_not_stop_the_gradient():
    module = nn.ModuleList([nn.Linear(1, 2), nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]), reduction="sum")])
    weights, at = Weights(module), torch.tensor([0, 0, 0, 0, 1.0, 3.0])
    found = loss_and_gradient(
        module, weights, at, lambda: [module[1](module[0](torch.ones(1, 1)), torch.tensor([1]))]
    )
    assert found[0] == pytest.approx(3 * math.log(2))
    assert found[1].tolist() == [1.5, -1.5, 1.5, -1.5, 0, 0]


def test_the_standard_error_of_a_worked_example():
    assert standard_error([1, 1, 1, 1], [2, 2, 4, 4]) == pytest.approx(math.sqrt(4 / 3) / 2)
    assert standard_error([1, 1, 1, 1], [2, 2, 4, 4], population=4) == 0
    assert math.isnan(standard_error([1], [2]))
    with pytest.raises(CflError, match="empty"):
        standard_error([], [])


def test_the_standard_error_matches_the_spread_of_resampled_probes():
    generator = np.random.default_rng(0)
    counts = generator.integers(1, 6, 400)
    before = generator.exponential(counts * 5.0)
    after = before + generator.normal(counts, 1)
    samples = [generator.choice(400, 200, replace=False) for _ in range(10_000)]
    spread = np.std([(after - before)[rows].sum() / counts[rows].sum() for rows in samples])
    errors = [standard_error(before[rows], after[rows], counts[rows], 400) for rows in samples[:500]]
    assert np.mean(errors) == pytest.approx(spread, rel=0.03)
