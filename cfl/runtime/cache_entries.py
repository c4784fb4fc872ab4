"""What the cache holds, and how it is kept within a bound."""

from __future__ import annotations

import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cfl.errors import require

CHECKSUMS = ".checksums.json"
"""In each entry. Its date is that of the entry's last use."""
DAY = 86_400
# Only what cfl itself names so is ever listed or deleted, since CFL_CACHE_DIR may hold other things.
ENTRY = re.compile(
    r"[^/]+/([0-9a-f]{24}|\.[0-9a-f]{24}[.0-9a-f]*\.partial)|images/[\w-]*mnist[\w-]*", re.IGNORECASE
)


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    idle_days: float

    @property
    def kind(self) -> str:
        return self.path.parent.name

    @property
    def is_unfinished(self) -> bool:
        return self.path.suffix == ".partial"


def entries(root: Path) -> list[Entry]:
    """Every entry, and what builds in progress or killed have left. The longest unused comes first."""
    found = []
    for path in root.glob("*/*"):
        if path.is_dir() and ENTRY.fullmatch(path.relative_to(root).as_posix()):
            with suppress(FileNotFoundError):  # another process has just moved or deleted it
                stats = [file.stat() for file in path.rglob("*") if file.is_file()]
                used = max(stat.st_mtime for stat in [*stats, path.stat()])
                found.append(Entry(path, sum(stat.st_size for stat in stats), (time.time() - used) / DAY))
    return sorted(found, key=lambda entry: -entry.idle_days)


def bound() -> float | None:
    """`$CFL_CACHE_MAX_GB`, in bytes."""
    text = os.environ.get("CFL_CACHE_MAX_GB", "").strip()
    require(
        re.fullmatch(r"(\d*\.?\d+)?", text), f"CFL_CACHE_MAX_GB must be a number such as 50, not {text!r}."
    )
    return float(text) * 1e9 if text else None


def shrink(root: Path, most: float) -> None:
    """Delete the longest unused entries until `most` bytes are left.

    One used within a day stays, since a run may have it open. So does a table, which cfl cannot build again.
    """
    found = entries(root)
    size = sum(entry.size for entry in found)
    for entry in found:
        if size > most and entry.idle_days > 1 and entry.kind != "tables":
            shutil.rmtree(entry.path, ignore_errors=True)
            size -= entry.size
