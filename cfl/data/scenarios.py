"""The three task sequences of Wiewel and Yang, "Localizing Catastrophic Forgetting in Neural Networks"."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
import xxhash

from cfl.data.image_sets import CLASSES, SIDE, Examples, load_image_set
from cfl.errors import require
from cfl.runtime import rng

if TYPE_CHECKING:
    from torch import Tensor

Scenario = Literal["itl", "idl", "icl"]
Domain = Literal["permuted", "inverted"]


@dataclass(frozen=True)
class Task:
    name: str
    head: int
    """The output layer that the task's examples use."""
    train: Examples
    test: Examples

    def sample(self, train: int | None, test: int | None, seed: int) -> Task:
        """The task with at most that many examples of each kind, drawn at random. None keeps all."""

        def draw(examples: Examples, size: int | None, kind: str) -> Examples:
            key = rng.key(seed, kind, self.name)
            return examples if size is None else examples.take(sample_rows(len(examples.labels), size, key))

        return replace(self, train=draw(self.train, train, "train"), test=draw(self.test, test, "test"))


def load_tasks(scenario: Scenario, domain: Domain, root: str | None, download: bool) -> list[Task]:
    """A scenario's tasks, in the order in which they are learned."""
    check_scenario(scenario, domain)
    mnist = load_image_set(root, "mnist", download)
    first = Task("MNIST", 0, *mnist)
    if scenario == "itl":
        return [first, Task("Fashion-MNIST", 1, *load_image_set(root, "fashion-mnist", download))]
    if scenario == "idl":
        return [first, Task(f"{domain} MNIST", 0, *(_shift(examples, domain) for examples in mnist))]
    tasks = [
        Task(f"digits {low} and {low + 1}", 0, *(part.take(part.labels // 2 == low // 2) for part in mnist))
        for low in range(0, CLASSES, 2)
    ]
    for task in tasks:
        require(
            len(task.train.labels) and len(task.test.labels),
            f"The MNIST files under --data.root lack training or test images of {task.name}. Use the full set.",
        )
    return tasks


def check_scenario(scenario: str, domain: str) -> None:
    for name, value, kind in (("scenario", scenario, Scenario), ("domain", domain, Domain)):
        require(value in get_args(kind), f"The {name} must be {' or '.join(get_args(kind))}, not {value!r}.")


def sample_rows(total: int, size: int | None, key: int) -> np.ndarray:
    """At most `size` of `total` rows, in order. Under one key, a smaller sample is part of a larger one."""
    return np.sort(np.random.default_rng(key).permutation(total)[:size])


def to_batch(examples: Examples, head: int | np.ndarray) -> dict[str, Tensor]:
    """`image` as [example, 1, 28, 28] from 0 to 1, with each example's `label` and `head`."""
    import torch

    return {
        "image": torch.from_numpy(examples.images[:, None] / np.float32(255)),
        "label": torch.from_numpy(examples.labels.astype(np.int64)),
        "head": torch.from_numpy(np.full(len(examples.labels), head, np.int64)),
    }


def fingerprint(tasks: Sequence[Task], *more: np.ndarray) -> str:
    """A hash of every pixel and label, and of `more`."""
    digest = xxhash.xxh3_128(repr([(task.name, task.head) for task in tasks]).encode())
    for array in [*(array for task in tasks for array in (*task.train, *task.test)), *more]:
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:24]


def _shift(examples: Examples, domain: Domain) -> Examples:
    if domain == "inverted":
        return Examples(255 - examples.images, examples.labels)
    order = np.argsort(rng.mix(np.arange(SIDE * SIDE), 0))  # one permutation, under any seed or NumPy
    images = examples.images.reshape(-1, SIDE * SIDE).take(order, axis=1)
    return Examples(images.reshape(-1, SIDE, SIDE), examples.labels)
