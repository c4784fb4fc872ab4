"""Size, cost and drift of the synthetic stream over 10 windows of 5 weeks.

python benchmarks/synthetic_stream.py
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from datetime import timedelta

import numpy as np

from cfl.data.synthetic import START, SyntheticOptions, generate

WINDOW = timedelta(weeks=5)


def trigrams(texts: Iterable[str]) -> list[tuple[str, str, str]]:
    return [gram for w in map(str.split, texts) for gram in zip(w, w[1:], w[2:], strict=False)]


def main() -> None:
    generate(SyntheticOptions(devices=1), seed=0, start=START, end=START + WINDOW)  # pay for the imports
    print(
        "| Devices | Drift | Rows | CPU seconds | Rows of a device in window 1: median, 99th percentile ",
        end="",
    )
    print("| Window 6's word triples that window 1 lacks |\n|---|---|---|---|---|---|")
    for devices, drift in ((1000, 0.0), (1000, 1.0), (10_000, 1.0)):
        began = time.process_time()
        table = generate(SyntheticOptions(devices, drift), seed=0, start=START, end=START + 10 * WINDOW)
        seconds = time.process_time() - began
        rows = table.to_pandas()
        first, sixth = (rows[(rows.timestamp - START) // WINDOW == number] for number in (0, 5))
        median, top = np.percentile(first.device_id.value_counts(), [50, 99])
        known = set(trigrams(first.text))
        new = np.mean([gram not in known for gram in trigrams(sixth.text)])
        print(
            f"| {devices:,} | {drift:g} | {len(rows):,} | {seconds:.1f} | {median:.0f}, {top:.0f} | {new:.0%} |"
        )


if __name__ == "__main__":
    main()
