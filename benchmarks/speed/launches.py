"""Operator launches in a round, as a GPU would see them. Counting them needs no GPU."""

from __future__ import annotations

from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.speed.workload import Workload
from cfl.engines.base import Engine
from cfl.engines.fast.engine import FastEngine
from cfl.engines.jobs import DeviceJob
from cfl.engines.reference import ReferenceEngine

FREE = {"empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view"}


class Counter(TorchDispatchMode):
    """Counts ATen operators other than views and allocations. Copies to the accelerator count."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not op.is_view and op.overloadpacket.__name__ not in FREE
        if (
            op is torch.ops.aten._to_copy.default
            and args[0].is_meta
            and kwargs.get("device") == torch.device("cpu")
        ):
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        return op(*args, **(kwargs or {}))


def _count(engine: Engine, jobs: list[DeviceJob]) -> int:
    with Counter() as counter:
        engine.train(jobs)
    return counter.count


def fast_launches(workload: Workload, budget_mb: int) -> int:
    """The whole round on PyTorch's `meta` device, which has shapes but no values, planned as for a GPU."""
    module = workload.module()
    for parameter in module.parameters():  # in place, since `to` would untie the weights
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(parameter.detach().to("meta")))
    engine = FastEngine(module, workload.data, workload.training, memory_budget_mb=budget_mb)
    with mock.patch.object(torch, "autocast", mock.MagicMock()):  # it does not know that device
        return _count(engine, workload.jobs)


def reference_launches(workload: Workload) -> int:
    """Its count does not depend on widths, so a narrow model's gives the cost of a device and of a step."""
    narrow = replace(workload, width=2 * workload.heads, vocab_size=50, accelerator="cpu")
    engine, job = ReferenceEngine(narrow.module(), narrow.data, narrow.training), narrow.warm_up_job
    engine.train([job])
    idle, busy = _count(engine, [replace(job, steps=[])]), _count(engine, [job])
    steps = sum(len(each.steps) for each in workload.jobs)
    return workload.devices * idle + steps * (busy - idle) // len(job.steps)
