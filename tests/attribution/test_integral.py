import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cfl.attribution.integral import PathIntegral, Shares, dot
from cfl.attribution.series import MAX_POINTS, Series
from cfl.errors import CflError
from cfl.runs.checkpoint import load_state, save_state


def differentiated(function, calls=None):
    def probe(weights):
        if calls is not None:
            calls.append(weights)
        weights = weights.clone().requires_grad_()
        loss = function(weights)
        return loss.item(), torch.autograd.grad(loss, weights)[0]

    return probe


def follow(function, path, sizes=None, **options):
    integral = PathIntegral(differentiated(function), sizes or {"w": len(path[0])}, **options)
    for before, after in itertools.pairwise(torch.as_tensor(path, dtype=torch.float64)):
        integral.step(before, after)
    return integral.shares


def walk(seed, steps, size, stride):
    moves = torch.randn(steps + 1, size, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return moves[0] + stride * moves[1:].cumsum(0)


@pytest.mark.parametrize(("rule", "shares", "residual"), [("left", [8, 1], 6), ("trapezoid", [13, 2], 0)])
def test_a_worked_example(rule, shares, residual):
    # L = x² + xy goes from 3 to 18, and its gradient (2x + y, x) from (4, 1) to (9, 3).
    found = follow(lambda w: w[0] ** 2 + w[0] * w[1], [[1, 2], [3, 3]], rule=rule)
    assert (found.by_element.tolist(), found.true_change, found.residual) == (shares, 15, residual)


@pytest.mark.parametrize("rule", ["trapezoid", "adaptive"])
@pytest.mark.parametrize("seed", range(3))
def test_shares_match_the_closed_form_on_a_quadratic(rule, seed):
    root, path = walk(seed, 6, 6, 1), walk(seed + 10, 20, 6, 0.5)
    a, b = root @ root.T, root[0]
    found = follow(lambda w: w @ a @ w / 2 + b @ w, path, {"first": 2, "second": 4}, rule=rule)
    expected = (((path[1:] + path[:-1]) / 2 @ a + b) * path.diff(dim=0)).sum(0)
    torch.testing.assert_close(found.by_element, expected, rtol=1e-12, atol=1e-10)
    torch.testing.assert_close(found.by_tensor, torch.stack([expected[:2].sum(), expected[2:].sum()]))
    assert (found.steps, found.gradients) == (19, 20)


def test_shares_depend_on_the_path_and_not_only_on_its_ends():
    assert follow(torch.prod, [[0, 0], [1, 0], [1, 1]]).by_element.tolist() == [0, 1]
    assert follow(torch.prod, [[0, 0], [0, 1], [1, 1]]).by_element.tolist() == [1, 0]


@pytest.mark.parametrize("seed", range(3))
def test_shares_match_gauss_legendre_on_a_relu_network(seed):
    inputs, labels = walk(seed, 64, 4, 0.3), torch.arange(64) % 3

    def loss(w):
        return F.cross_entropy((inputs @ w[:32].view(4, 8) + w[32:40]).relu() @ w[40:].view(8, 3), labels)

    path = walk(seed + 10, 9, 64, 0.1)
    nodes, weights = map(torch.tensor, np.polynomial.legendre.leggauss(200))
    expected = sum(
        weights / 2 @ torch.vmap(torch.func.grad(loss))(a + (nodes[:, None] + 1) / 2 * (b - a)) * (b - a)
        for a, b in itertools.pairwise(path)
    )

    def error(**options):
        return float((follow(loss, path, **options).by_element - expected).abs().sum() / expected.abs().sum())

    assert error(tolerance=1e-5) < 0.002
    assert error(tolerance=1e-5) < error() < 0.02 < error(rule="left")


def test_simpsons_rule_is_exact_on_a_quartic_for_one_more_gradient():
    found = follow(lambda w: (w**4).sum(), [[0, 1], [1, 3]])
    assert found.by_element.tolist() == pytest.approx([1, 80])
    assert (found.gradients, found.capped_steps) == (3, 0)


def test_bisection_gets_across_a_spike():
    def spike(w):
        return (w + 3 * torch.exp(-(((w - 0.2) / 0.12) ** 2))).sum()

    assert abs(follow(spike, [[0], [1]], rule="trapezoid").residual) > 1
    found = follow(spike, [[0], [1]])
    assert abs(found.residual) < 0.01 * found.true_change
    assert 5 < found.gradients < 33 and not found.capped_steps


def test_a_jump_hits_the_cap_and_stays_in_the_residual():
    found = follow(lambda w: (w + (w > 0.3)).sum(), [[0], [1]])
    assert (found.attributed, found.residual, found.capped_steps) == (pytest.approx(1), pytest.approx(1), 1)


def test_a_bias_too_small_for_any_one_step_does_not_add_up():
    def ripple(w):  # its slope is 1.015 at whole numbers, and 1 on average
        return (w + 0.015 * torch.sin(2 * math.pi * w) / (2 * math.pi)).sum()

    path = torch.arange(201.0)[:, None]
    assert follow(ripple, path, rule="trapezoid").residual == pytest.approx(-0.015 * 200)
    assert abs(follow(ripple, path).residual) < 0.01 * 200


def test_rounding_in_the_loss_is_not_refined():
    integral = PathIntegral(differentiated(lambda w: 10 + w.sum()), {"w": 1})
    assert integral.step(torch.zeros(1), torch.full((1,), 1e-7)).gradients == 2


def test_each_point_is_evaluated_once_across_stretches():
    calls, path = [], walk(0, 5, 3, 1)
    integral = PathIntegral(differentiated(lambda w: w @ w, calls), {"w": 3}, per_element=False)
    changes = []
    for before, after in itertools.pairwise(path):
        step = integral.step(before, after)
        assert float(dot(step.gradient, after - before)) == pytest.approx(step.true_change)
        changes.append(integral.take())
    assert torch.equal(torch.stack(calls), path)
    assert [shares.true_change for shares in changes] == pytest.approx(path.square().sum(1).diff().tolist())
    assert changes[0].by_element is None


def test_shares_accumulate_in_float64():
    integral = PathIntegral(differentiated(lambda w: w[0] * w[1]), {"w": 2})
    path = torch.tensor([[0, 1e8], [1, 1e8], [1, 1], [2, 1]], dtype=torch.float32)
    for before, after in itertools.pairwise(path):
        integral.step(before, after)
    assert integral.shares.by_element[0].item() == 100_000_001


def test_dot_is_exact_across_chunks():
    ones = torch.ones(3 * 2**20 + 5)
    assert dot(ones, ones.index_fill(0, torch.tensor([0]), 2.0**40)).item() == 2**40 + len(ones) - 1


@pytest.mark.parametrize("cut", [0, 1, 7])
def test_a_restored_integral_continues_bit_for_bit(tmp_path, cut):
    path = walk(0, 12, 5, 0.7).float()
    whole, resumed = (PathIntegral(differentiated(lambda w: w.sin().prod()), {"w": 5}) for _ in range(2))
    for i, (before, after) in enumerate(itertools.pairwise(path)):
        if i == cut:
            save_state(tmp_path / "state", whole.state_dict())
            resumed.load_state_dict(load_state(tmp_path / "state"))
        for integral in [whole, resumed][: 1 + (i >= cut)]:
            integral.step(before, after)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda w: w.sqrt().sum(), "gradient in bias"), (lambda w: w.sum() + math.inf, r"loss \(inf\)")],
)
def test_non_finite_values_are_named(function, message):
    with pytest.raises(CflError, match=f"At step 1, the probe has a non-finite {message}"):
        follow(function, [[1, 1], [1, 0]], {"weight": 1, "bias": 1})


def test_the_series_stays_bounded_even_and_exact():
    series = Series()
    for step in range(1, 5002):
        shares = Shares(torch.tensor([2.0 * step]), true_change=3.0 * step, steps=step)
        series.add(shares)
        assert len(series.points) <= MAX_POINTS
    assert series.until(shares) == [[step, 3 * step, 2 * step] for step in [*range(0, 5001, 16), 5001]]
