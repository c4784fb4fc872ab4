"""Online EWC on permuted MNIST in plain torch: from the published setting to cfl's, one difference at a time.

    python benchmarks/plain_ewc.py --root DATA

The first row follows the code behind the table of Buzzega et al. (2020), github.com/aimagelab/mammoth. Each further
row is the one before it, but for what its name says. Both settings scale pixels to [0, 1], permute the first task too,
draw matrices by Xavier's rule, clip nothing, and sum the tasks' Fisher diagonals. Runs already in --out are kept.
"""

import argparse
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import pandas as pd
import torch

from cfl.data.image_sets import load_image_set

TASKS, BATCH, RATE, WIDTHS = 20, 128, 0.1, (784, 100, 100, 10)


@dataclass(frozen=True)
class Setting:
    images: int = 60_000
    """Those trained on; the rest are for validation. A task's last batch takes what is left."""
    measured: int = 60_000
    """Those that the Fisher diagonal is a mean over."""
    by_probability: bool = True
    """Whether a squared gradient is weighted by its label's probability."""
    strength: float = 1.4
    """In cfl's terms: the table's λ of 0.7 multiplies a penalty that has no ½."""
    proximal: bool = False
    zero_biases: bool = True


CHANGES = {
    "as published": {},
    "tuned": {"images": 57_984, "strength": 12.6},
    "proximal pull": {"proximal": True},
    "Fisher from 500 images": {"measured": 500},
    "unweighted, at cfl's strength": {"by_probability": False, "strength": 9.0},
    "random biases": {"zero_biases": False},
    "a last batch of 16": {"images": 58_000},
}
"""Seed 0 also runs a third of the tuned strength and three times it, which are worse on the validation images."""


def forward(weights, pixels):
    """Each layer's input, then the logits. `weights` is a matrix and a bias for each layer."""
    values = [pixels]
    for matrix, bias in zip(weights[::2], weights[1::2], strict=True):
        out = torch.addmm(bias, values[-1], matrix)
        values.append(out if bias is weights[-1] else out.relu_())
    return values


def gradients(weights, pixels, labels, power=1, by_probability=False):
    """The sum over examples of each one's gradient to that power. A matrix's is its input ⊗ its output's gradient."""
    *inputs, logits = forward(weights, pixels)
    error, label = logits.softmax(1), (torch.arange(len(labels)), labels)
    scale = error[label].sqrt()[:, None] if by_probability else 1
    error[label] -= 1
    error, found = error * scale, []
    for layer in reversed(range(len(inputs))):
        left, right = (inputs[layer], error) if power == 1 else (inputs[layer] ** power, error**power)
        found = [left.T @ right, right.sum(0), *found]
        if layer:
            error = error @ weights[2 * layer].T * inputs[layer].sign()
    return found


def run(setting, seed, train, test):
    """The mean accuracy over all tasks after the last. The first layer's rows are permuted, not the pixels."""
    torch.manual_seed(seed)
    orders, weights = [torch.randperm(784) for _ in range(TASKS)], []
    for inputs, outputs in pairwise(WIDTHS):
        bias = (2 * torch.rand(outputs) - 1) / inputs**0.5
        weights += [
            torch.nn.init.xavier_uniform_(torch.empty(inputs, outputs)),
            bias * (not setting.zero_biases),
        ]
    fisher = [torch.zeros_like(each) for each in weights]
    for order in orders:
        weights[0], fisher[0] = weights[0][order], fisher[0][order]
        anchor, pull = [each.clone() for each in weights], [RATE * setting.strength * each for each in fisher]
        pull = [each / (1 + each) for each in pull] if setting.proximal else pull
        rows = torch.randperm(60_000)
        rows = rows[rows < setting.images]
        for batch in rows.split(BATCH):
            step = gradients(weights, train[0].index_select(0, batch), train[1][batch])
            if not setting.proximal:
                torch._foreach_lerp_(weights, anchor, pull)
            torch._foreach_add_(weights, step, alpha=-RATE / len(batch))
            if setting.proximal:
                torch._foreach_lerp_(weights, anchor, pull)
        rows = rows[: setting.measured]
        for batch in rows.split(512):
            squares = gradients(weights, train[0][batch], train[1][batch], 2, setting.by_probability)
            torch._foreach_add_(fisher, squares, alpha=1 / len(rows))
        weights[0], fisher[0] = weights[0][order.argsort()], fisher[0][order.argsort()]

    def accuracy(pixels, labels):
        right = [
            forward([weights[0][order], *weights[1:]], pixels)[-1].argmax(1) == labels for order in orders
        ]
        return round(100 * torch.cat(right).double().mean().item(), 2)

    return {"validation": accuracy(*(each[setting.images :] for each in train)), "test": accuracy(*test)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--root", required=True, help="the folder that holds mnist/")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("docs/results/plain_ewc.csv"))
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    parts = load_image_set(args.root, "mnist")
    data = [(torch.tensor(images).flatten(1) / 255, torch.tensor(labels).long()) for images, labels in parts]
    rows, setting = pd.read_csv(args.out).to_dict("records") if args.out.exists() else [], Setting()
    for change, keys in CHANGES.items():
        setting = replace(setting, **keys)
        runs = [(setting.strength, seed) for seed in range(args.seeds)]
        runs += [(round(setting.strength * by, 1), 0) for by in (1 / 3, 3) if change == "tuned"]
        for strength, seed in runs:
            name = {"change": change, "strength": strength, "seed": seed}
            if not any(name.items() <= row.items() for row in rows):
                rows.append(name | run(replace(setting, strength=strength), seed, *data))
                pd.DataFrame(rows).to_csv(args.out, index=False)
    table = pd.DataFrame(rows).groupby(["change", "strength"], sort=False)[["validation", "test"]]
    print(table.agg(["mean", "std"]).round(1).to_string())


if __name__ == "__main__":
    main()
