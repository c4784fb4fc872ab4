"""A classifier's labels: their numbers, and what becomes of rows that have none."""

from __future__ import annotations

import numpy as np

from cfl.data.notes import Notes, plural
from cfl.data.rows import WARMUP, SourceRows
from cfl.errors import require

MAX_LABELS = 50_000


def numbered(rows: SourceRows) -> tuple[list[str], np.ndarray]:
    """Every label of the source, in order, and each row's position among them, or -1.

    Whole numbers are ordered by value, so that labels 0 to n keep their numbers.
    """
    names, codes = rows.label_names, rows.table["label"].to_numpy()
    require(
        2 <= len(names) <= MAX_LABELS,
        f"--data.label_column holds {plural(len(names), 'distinct label')}, and a classifier takes 2 to "
        f"{MAX_LABELS:,}. Name the column that holds each row's class.",
    )
    if not all(name.removeprefix("-").isdecimal() and len(name) < 20 for name in names):
        return names, codes
    order = sorted(range(len(names)), key=lambda code: int(names[code]))
    return [names[code] for code in order], np.append(np.argsort(order), -1).astype(np.int32)[codes]


def labelled(labels: np.ndarray, part: np.ndarray, notes: Notes) -> np.ndarray:
    """Which examples have a label. The others can neither train nor test a classifier."""
    has_label, early = labels >= 0, part == WARMUP
    notes.drop("no label", (~has_label & ~early).sum())
    notes.leave_out("before window 1 with no label to warm up on", (~has_label & early).sum())
    require(
        has_label[~early].any(),
        "No row in any window has a label. Check --data.label_column and --data.start.",
    )
    if early.any() and not has_label[early].any():
        notes.warn(
            "No text before window 1 has a label, so there is no warm-up, and general learning may swamp "
            "forgetting. To have one, move --data.start later."
        )
    return has_label
