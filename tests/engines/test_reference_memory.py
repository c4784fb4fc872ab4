"""The reference engine's evaluation and probes, held to the budget by torch's own profiler."""

import numpy as np
import pytest
from torch.profiler import ProfilerActivity, profile

from cfl.engines.base import LocalTraining
from cfl.engines.select import select_engine
from tests.engines.fast_cases import Text, distance, model

ROWS, BUDGET_MB = np.arange(200), 4


def peak_mb(operation):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = operation(ROWS)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return np.cumsum(changes).max() / 2**20, result


@pytest.mark.parametrize("shape", [{"vocab": 4000}, {"inner": 512}], ids=["logits", "activations"])
@pytest.mark.parametrize("operation", ["evaluate", "gradient"])
def test_the_budget_bounds_memory_and_changes_no_result(shape, operation):
    task, data = model(**shape), Text(rows=len(ROWS), vocab=shape.get("vocab", 40), longest=30)
    (large, expected), (small, actual) = (
        peak_mb(
            getattr(
                select_engine("reference", task, data, LocalTraining(0), memory_budget_mb=mb)[0], operation
            )
        )
        for mb in (1000, BUDGET_MB)
    )
    assert BUDGET_MB / 4 < small <= BUDGET_MB < large / 4
    if operation == "gradient":
        assert distance(actual[1], expected[1]) < 1e-12
        actual, expected = actual[0], expected[0]
    np.testing.assert_allclose(actual.sums, expected.sums, rtol=1e-12)
