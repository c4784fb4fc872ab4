"""What surrounds the engine: its share of a run, memory over many rounds, and the population's size.

python benchmarks/whole_run.py [overhead] [memory] [population] [help]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import cfl
from cfl.data.tokens import TokenTable
from cfl.defences.buffers import Buffers
from cfl.federated.cohorts import Cohorts
from cfl.federated.loop import Simulation

BASE = [
    "configs/alexa_like.yaml",
    {"baseline": False, "warmup.epochs": 0, "attribution.enabled": False, "wandb.mode": "disabled"},
]


class Meter(cfl.Callback):
    """Each round's CPU seconds, and the resident memory after it (Linux)."""

    def __init__(self):
        self.seconds, self.megabytes = [], []

    def on_window_start(self, run, window):
        self.last = time.process_time()

    def on_round_end(self, run, round):
        self.seconds.append((time.process_time() - self.last) / round.record["examples"])
        self.megabytes.append(
            int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
        )
        self.last = time.process_time()


def fit(keys):
    meter = Meter()
    with tempfile.TemporaryDirectory() as folder:
        cfl.fit([*BASE, keys], out_dir=folder, callbacks=[meter], quiet=True)
    return meter


def overhead():
    """The main job without warm-up and attribution, which would only make the shares smaller."""
    parts = [
        ("run", Simulation, "run"),
        ("sampling", Cohorts, "__init__"),
        ("sampling", Cohorts, "sample"),
        ("replay", Buffers, "after"),
        ("replay", Buffers, "origins"),
        ("batching", TokenTable, "packed"),
    ]
    seconds = {name: 0.0 for name, _, _ in parts}

    def timed(name, function):
        def wrapper(*args, **kwargs):
            start = time.process_time()
            result = function(*args, **kwargs)
            seconds[name] += time.process_time() - start
            return result

        return wrapper

    with ExitStack() as stack:
        for name, owner, method in parts:
            stack.enter_context(mock.patch.object(owner, method, timed(name, getattr(owner, method))))
        fit({})
    whole = seconds.pop("run")
    shares = ", ".join(f"{name} {part / whole:.1%}" for name, part in seconds.items())
    print(f"Of {whole:.1f} CPU seconds: {shares}; together {sum(seconds.values()) / whole:.1%}.")


def memory():
    keys = {"data.windows": 4, "federated.rounds_per_window": 50, "federated.cohort_size": 8}
    megabytes = fit(keys | {"attribution.enabled": True, "attribution.probe_size": 32}).megabytes
    peaks = ", ".join(f"{max(megabytes[start : start + 50]):.0f}" for start in range(0, 200, 50))
    print(f"Largest resident MB in each 50 of 200 rounds: {peaks}.")


def population():
    keys = {"data.windows": 2, "data.synthetic.warmup_weeks": 1, "data.max_test_examples": 100}
    # In turns, since a shared machine's speed drifts.
    medians = [
        statistics.median(fit(keys | {"data.synthetic.devices": n}).seconds) for n in (1_000, 100_000) * 3
    ]
    small, large = min(medians[::2]), min(medians[1::2])
    print(f"A round's time per example with 100,000 devices is {large / small:.2f} of that with 1,000.")


def help_time():
    for command in ("fit", "localize", "inspect", "sweep", "report", "dashboard"):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "cfl.cli", command, "--help"], check=True, capture_output=True)
        print(f"cfl {command} --help: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    measures = {"overhead": overhead, "memory": memory, "population": population, "help": help_time}
    for name in sys.argv[1:] or measures:
        measures[name]()
