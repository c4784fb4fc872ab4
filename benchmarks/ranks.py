"""How much faster is a round on two ranks than on one, with one thread each?

    python benchmarks/ranks.py [flags of cfl fit]

It alternates whole `cfl fit` commands on the same cohorts, and compares their rounds' wall time. It also
runs two one-rank commands side by side: what they lose to each other caps the gain on this machine.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import cfl

RUN = [
    "--model.name=scratch:tiny",
    "--warmup.epochs=0",
    "--data.windows=1",
    "--data.max_test_examples=100",
    "--federated.cohort_size=200",
    "--federated.rounds_per_window=6",
    "--fabric.accelerator=cpu",
    "--wandb.mode=disabled",
]


def seconds_per_round(ranks):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "cfl.cli", "fit", *RUN, *sys.argv[1:], f"--fabric.devices={ranks}"]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run([*command, f"--out_dir={folder}"], env=environment, check=True, capture_output=True)
        return cfl.load_run(folder).table("rounds").seconds[1:].mean()


if __name__ == "__main__":
    ratios = []
    for _ in range(3):
        one, two = seconds_per_round(1), seconds_per_round(2)
        with ThreadPoolExecutor() as pool:
            ceiling = 2 * one / statistics.mean(pool.map(seconds_per_round, [1, 1]))
        ratios.append(one / two)
        print(f"one rank {one:.3f} s, two {two:.3f} s: {one / two:.2f}x; ceiling {ceiling:.2f}x", flush=True)
    print(f"median: {statistics.median(ratios):.2f}x")
