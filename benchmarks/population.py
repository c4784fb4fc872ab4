"""Does a run's time grow with the number of devices, given the same rows and the same cohort?

    python benchmarks/population.py

200,000 synthetic rows are dealt at random to 100 and to 100,000 ids. Training and testing are kept tiny, so that what
depends on the population shows: 4 windows of 2 rounds, 20 devices with 2 examples each, and replay buffers of 10.
Each figure is the least CPU time of `fit` over the repeats, with the data already cached.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import cfl

ROWS = 200_000
KEYS = {
    "data": {"windows": 4, "window_length": "100d", "test_length": "1d"},
    "model.name": "scratch:nano",
    "warmup.epochs": 0,
    "federated": {"rounds_per_window": 2, "cohort_size": 20, "max_examples_per_device": 2},
    "replay": {"class_path": "ApproximateUniform", "size": 10},
    "wandb.mode": "disabled",
}


def table(devices):
    generator = np.random.default_rng(0)
    words = np.array([f"w{chr(97 + i % 26)}{chr(97 + i // 26)}" for i in range(200)])
    text = [" ".join(row) for row in words[generator.integers(0, len(words), (ROWS, 4))]]
    times = pd.Timestamp("2020-01-06") + pd.to_timedelta(generator.integers(0, 500 * 86400, ROWS), unit="s")
    ids = [f"d{number}" for number in generator.integers(0, devices, ROWS)]
    return pd.DataFrame({"device_id": ids, "timestamp": times, "text": text})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for devices in (100, 100_000):
            source, seconds = Path(folder, f"{devices}.parquet"), []
            table(devices).to_parquet(source)
            for repeat in range(args.repeats + 1):
                started = time.process_time()
                out_dir = Path(folder, f"{devices}-{repeat}")
                run = cfl.fit(KEYS, data={"source": source}, out_dir=out_dir, quiet=True)
                seconds.append(time.process_time() - started)
            print(f"{run.summary['devices']:,} devices: {min(seconds[1:]):.2f} s")


if __name__ == "__main__":
    main()
