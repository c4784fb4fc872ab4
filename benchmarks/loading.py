"""Time and peak memory of loading text, from an empty cache and from a full one.

    python benchmarks/loading.py                                  # 100,000 and 1 million rows, each format
    python benchmarks/loading.py --rows 10000000 --formats parquet  # 100,000 devices
    python benchmarks/loading.py --rows 2000 --words 1000 10000     # long texts
    python benchmarks/loading.py --formats csv --against FOLDER     # beside another checkout of cfl

The rows are synthetic: a device for every 100 rows, heavy-tailed activity, unsorted times, and words drawn
by Zipf's law from 200,000, so that nearly every text is distinct. Each load runs in a process of its own.
"""

from __future__ import annotations

import argparse
import itertools
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

ROWS_PER_DEVICE = 100
LEXICON = 200_000


def blocks(rows: int, words: int) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.compute as pc

    draw, devices = np.random.default_rng(0), max(rows // ROWS_PER_DEVICE, 1)
    letters = draw.integers(97, 123, (LEXICON, 9), np.uint8)
    lexicon = pa.array([bytes(word[: 2 + len(str(rank))]).decode() for rank, word in enumerate(letters)])
    ids = pa.array([f"device-{number:07d}" for number in range(devices)])
    activity, step = draw.lognormal(0, 1, devices), max(1, 1_000_000 // words)
    for first in range(0, rows, step):
        count = min(step, rows - first)
        offsets = np.concatenate([[0], np.cumsum(1 + draw.poisson(words - 1, count))]).astype(np.int32)
        chosen = lexicon.take((LEXICON ** draw.random(offsets[-1])).astype(int) - 1)
        yield pa.table(
            {
                "device_id": ids.take(draw.choice(devices, count, p=activity / activity.sum())),
                "timestamp": pa.array(
                    draw.integers(1_700_000_000, 1_735_000_000, count), pa.timestamp("s", "UTC")
                ),
                "text": pc.binary_join(pa.ListArray.from_arrays(offsets, chosen), " "),
            }
        )


def write(path: Path, rows: int, words: int) -> None:
    import pyarrow.csv
    import pyarrow.parquet

    tables = blocks(rows, words)
    first = next(tables)
    tables = itertools.chain([first], tables)
    if path.suffix == ".jsonl":
        with path.open("w") as file:
            for table in tables:
                table = table.set_column(1, "timestamp", table["timestamp"].cast("string"))
                file.writelines(json.dumps(record) + "\n" for record in table.to_pylist())
        return
    writer_class = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter
    with writer_class(path, first.schema) as writer:
        for table in tables:
            writer.write_table(table)


def load(path: Path, model_name: str, checkout: Path) -> tuple[float, float, int, int]:
    """CPU seconds, peak resident bytes, devices and rows."""
    sys.path.insert(0, str(checkout))
    from cfl.data import building, loading  # noqa: F401  (imports are not timed)
    from cfl.data.text import TextData

    data, started = TextData(str(path)), time.process_time()
    data.prepare(SimpleNamespace(tokenizer_name=model_name))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.process_time() - started, peak, len(data.partition.device_ids), len(data.table.identities)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    formats = ["parquet", "csv", "jsonl"]
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--words", type=int, nargs="+", default=[8], help="the mean number of words in a row")
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    parser.add_argument("--model", default="scratch:tiny", help="whose tokeniser to use")
    parser.add_argument(
        "--against", type=Path, nargs="+", default=[], help="other checkouts to load each file with"
    )
    options = parser.parse_args()
    checkouts = {
        "this": Path(__file__).parents[1],
        **{path.name: path.absolute() for path in options.against},
    }

    print(
        "| checkout | format | rows | words a row | devices | CPU s | peak MB | cache MB "
        "| again: CPU s | again: peak MB |"
    )
    print("|---" * 10 + "|")
    for form, rows, words in itertools.product(options.formats, options.rows, options.words):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"rows.{form}"
            apart(write, path, rows, words)
            for name, checkout in checkouts.items():
                os.environ["CFL_CACHE_DIR"] = str(cache := Path(folder) / name)
                seconds, peak, devices, loaded = apart(load, path, options.model, checkout)
                seconds_again, peak_again, _, _ = apart(load, path, options.model, checkout)
                disk = sum(file.stat().st_size for file in cache.rglob("*") if file.is_file())
                print(
                    f"| {name} | {form} | {loaded:,} | {words:,} | {devices:,} | {seconds:.1f} | {peak / 1e6:,.0f} "
                    f"| {disk / 1e6:,.0f} | {seconds_again:.2f} | {peak_again / 1e6:,.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
