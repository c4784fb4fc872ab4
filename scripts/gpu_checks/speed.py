"""What the speed benchmark is asked for, and what its table says."""

from __future__ import annotations

import re
from typing import Any

DEVICES = {"llama-lora": 50, "base": 800, "miniature": 4}
PEERS = ("pfl", "pfl-masked")
PROCESSES = {"cuda": [4, 8], "cpu": [2]}
TARGETS = {"times_pfl": 10, "share_of_limit": 0.3}
"""For one H100 in bf16. They are reported, and missing one fails nothing."""


def arguments(model: str, accelerator: str, processes: list[int]) -> list[str]:
    """The miniature splits the stock loop too, so that splitting is tried where pfl is not installed."""
    where = ["--accelerator", accelerator, "--precision", "bf16-mixed"]
    only = [f"{name}-x{count}" for count in processes for name in PEERS]
    only += ["stock-x2"] if model == "miniature" else []
    return ["--model", model, "--devices", str(DEVICES[model]), *where, "--repeats", "1", "--only", *only]


def figures(output: str) -> dict[str, Any]:
    """The table as it was printed, and the two figures that have targets. One that is missing is None."""
    lines = [line for line in output.splitlines() if line.startswith(("|", "The limit", "Skipping"))]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("|")]
    ratios = {row[0]: float(row[rows[0].index("× fast")]) for row in rows if row[0].startswith(PEERS)}
    share = re.search(r"reaches ([\d.]+)%", output)
    return {
        "times_pfl": min(ratios.values(), default=None),
        "best_pfl": min(ratios, key=ratios.__getitem__, default=None),
        "share_of_limit": round(float(share[1]) / 100, 3) if share else None,
        "table": lines,
    }
