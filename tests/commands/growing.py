"""A file that grows by a window at a time, and runs on it."""

import numpy as np
import pandas as pd

import cfl

START = pd.Timestamp("2024-01-01")
WORDS = "red green blue lamp tulip river stone cloud paper glass north south".split()  # noqa: SIM905
KEYS = {
    "data.start": "2024-01-06",
    "data.window_length": "5d",
    "model.name": "scratch:nano",
    "warmup.epochs": 1,
    "federated.rounds_per_window": 2,
    "federated.cohort_size": 4,
    "federated.client_batch_size": 4,
    "federated.client_lr": 0.5,
    "replay": "ApproximateUniform",
    "replay.size": 3,
    "attribution.word_min_devices": 2,
    "checkpoint.keep_windows": True,
    "fabric.accelerator": "cpu",
    "wandb.mode": "disabled",
}


def rows(windows):
    """Five days a window, and five before the first. In window 3 come devices whose ids sort among the old ones."""
    rng, table = np.random.default_rng(0), []
    for day in range(5 + 5 * windows):
        for device in "bdfhjl" + "aem" * (day >= 15):
            for hour in (6, 18):
                words = rng.choice(WORDS[day // 5 : day // 5 + 7] if day >= 5 else WORDS, 4)
                time = START + pd.Timedelta(days=day, hours=hour)
                table.append(
                    (device, time, " ".join(words), day // 5, "abc"[len(words[0]) % 3], "xy"[device < "g"])
                )
    return pd.DataFrame(table, columns=["device_id", "timestamp", "text", "month", "intent", "locale"])


def fit(out_dir, windows, keys=(), table=None, **more):
    data = {"data.source": rows(windows) if table is None else table, "data.windows": windows}
    return cfl.fit([KEYS, data, dict(keys)], out_dir=out_dir, **more)
