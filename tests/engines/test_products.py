"""Products through OpenBLAS, against torch's own in float64."""

from itertools import product

import pytest
import torch

from cfl.engines.fast import openblas, products

LAYOUTS = {
    "rows": lambda m, n: torch.randn(m, n),
    "columns": lambda m, n: torch.randn(n, m).T,
    "padded rows": lambda m, n: torch.randn(m + 1, n + 3)[1:, 2:-1],
    "padded columns": lambda m, n: torch.randn(n, m + 3)[:, :m].T,
    "every other": lambda m, n: torch.randn(2 * m, 2 * n)[::2, ::2],
    "repeated": lambda m, n: torch.randn(1, n).expand(m, n),
}


@pytest.fixture
def always_openblas(monkeypatch):
    monkeypatch.setattr(products, "takes_openblas", lambda a, b: True)


@pytest.mark.parametrize("shape", [(5, 7, 3), (1, 4, 6), (6, 1, 4), (4, 6, 1), (1, 1, 1)], ids=str)
def test_every_layout_gives_the_product_and_touches_nothing_else(always_openblas, shape):
    (m, k, n), _ = shape, torch.manual_seed(0)
    for left, right, beta, by_columns in product(LAYOUTS.values(), LAYOUTS.values(), (0, 1), (False, True)):
        a, b, frame = left(m, k), right(k, n), torch.randn(9, 9)
        frame = frame.T if by_columns else frame
        target, expected = frame[1 : m + 1, 2 : n + 2], frame.double()
        expected[1 : m + 1, 2 : n + 2].addmm_(a.double(), b.double(), beta=beta)
        products.add_product(target if beta else target.fill_(torch.nan), a, b, beta)
        torch.testing.assert_close(frame, expected.float())
        bias = torch.randn(n)
        torch.testing.assert_close(products.product(a, b, bias), a @ b + bias)


def test_blas_takes_the_usual_layouts():
    taken = [
        name for name, a in LAYOUTS.items() if openblas.add_product(torch.ones(3, 2), a(3, 4), a(4, 2), 1)
    ]
    assert taken == ["rows", "columns", "padded rows", "padded columns"]


def test_it_is_left_alone_with_several_threads(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "4")
    assert not products.takes_openblas(torch.ones(512, 512), torch.ones(512, 512))
