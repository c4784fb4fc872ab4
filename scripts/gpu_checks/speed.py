"""What the speed benchmark is asked for, and what its table says."""

from __future__ import annotations

import re
from typing import Any

DEVICES = {"llama-lora": 50, "base": 800, "miniature": 4}
PEERS = ("pfl", "pfl-masked")
TARGETS = {"times_pfl": 10, "share_of_limit": 0.3}
"""For one H100 in bf16. They are reported, and missing one fails nothing."""


def arguments(model: str, accelerator: str) -> list[str]:
    where = ["--accelerator", accelerator, "--precision", "bf16-mixed"]
    return ["--model", model, "--devices", str(DEVICES[model]), *where, "--repeats", "1", "--only", *PEERS]


def figures(output: str) -> dict[str, Any]:
    """The table as it was printed, and the two figures that have targets. One that is missing is None."""
    lines = [line for line in output.splitlines() if line.startswith(("|", "The limit", "Skipping"))]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("|")]
    ratios = [float(row[rows[0].index("× fast")]) for row in rows if row[0] in PEERS]
    share = re.search(r"reaches ([\d.]+)%", output)
    return {
        "times_pfl": min(ratios, default=None),
        "share_of_limit": round(float(share[1]) / 100, 3) if share else None,
        "table": lines,
    }
