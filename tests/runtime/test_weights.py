import pytest
import torch

from cfl.runtime.weights import norm


def test_the_norm_of_a_large_tensor_is_exact():
    large = torch.full((4_000_000,), 0.1)
    assert float(norm([large, large[:1] * 1500])) == pytest.approx(250, rel=1e-7)
    assert float(norm([large.view(-1, 500)])) == pytest.approx(200, rel=1e-6)
