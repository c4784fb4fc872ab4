"""Writing files and cache entries so that a kill or a full disk never leaves half of one."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cfl.errors import CflError


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path beside `target` to write a file or folder to, and move it into place on success."""
    partial = target.with_name(f".{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove(partial)
        yield partial
        for path in [partial, *partial.rglob("*")]:
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        if partial.is_dir():
            remove(target)
        os.replace(partial, target)
    except OSError as error:
        raise CflError(
            f"Cannot write {target}: {error.strerror or error}. "
            "Free some space or choose a writable folder, then run the same command again."
        ) from error
    finally:
        remove(partial)


def write_text(target: Path, text: str) -> None:
    """Replace `target` with `text` in one step."""
    with atomic(target) as path:
        path.write_text(text, encoding="utf-8")


def remove(path: Path) -> None:
    """Delete a file or folder, if there is one."""
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def fingerprint(value: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def cache_root() -> Path:
    """`$CFL_CACHE_DIR`, or `cfl` under the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cfl"
    return Path(os.environ.get("CFL_CACHE_DIR") or default).expanduser().absolute()


def cached(kind: str, identity: Any, build: Callable[[Path], None]) -> Path:
    """The cache folder for `identity`, filled by `build(folder)` once, however many processes ask."""
    from filelock import FileLock

    folder = cache_root() / kind / fingerprint(identity)
    if folder.exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{folder}.lock").acquire()
    except OSError as error:
        raise CflError(
            f"Cannot use the cache at {folder.parent}: {error}. Set CFL_CACHE_DIR to a writable folder."
        ) from error
    with lock:
        if not folder.exists():
            with atomic(folder) as partial:
                partial.mkdir()
                build(partial)
    return folder
