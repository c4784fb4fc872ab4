"""The IDX format of MNIST and its relatives, plain or gzipped."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from cfl.errors import CflError

MAX_BYTES = 2**31


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """An array of unsigned bytes with that many dimensions. Compression is told by content, not by name."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            header = file.read(4 + 4 * dimensions)
            if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, 8, dimensions]):
                raise damaged(path, f"it does not start as a {dimensions}-dimensional IDX file of bytes does")
            shape = struct.unpack(f">{dimensions}I", header[4:])
            size = math.prod(shape)
            if size > MAX_BYTES:
                raise damaged(path, f"its header promises {size:,} bytes, and the limit is 2 GiB")
            content = file.read(size + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise damaged(path, f"it cannot be unpacked: {error}") from error
    except OSError as error:
        raise CflError(f"Cannot read {path}: {error.strerror or error}. Check its permissions.") from error
    if len(content) != size:
        found = "more" if len(content) > size else f"only {len(content):,}"
        raise damaged(path, f"its header promises {size:,} bytes, and it holds {found}")
    return np.frombuffer(content, np.uint8).reshape(shape)


def damaged(path: Path, reason: str) -> CflError:
    return CflError(f"{path} is damaged: {reason}. Replace it, or delete it so that it is downloaded again.")
