"""Small synthetic image sets in the IDX format. Class c is a bright bar in row 2c + 4, over noise."""

import gzip
import struct

import numpy as np

from cfl.data.image_sets import FILES


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def write_images(root, train=200, test=60, seed=0):
    generator = np.random.default_rng(seed)
    for name in ("mnist", "fashion-mnist"):
        (root / name).mkdir(parents=True, exist_ok=True)
        for size, stems in ((train, FILES[:2]), (test, FILES[2:])):
            labels = (np.arange(size) % 10).astype(np.uint8)
            images = generator.integers(0, 100, (size, 28, 28), np.uint8)
            images[np.arange(size), 2 * labels + 4] = 255
            images = images if name == "mnist" else images.transpose(0, 2, 1)
            for stem, array in zip(stems, (images, labels), strict=True):
                (root / name / f"{stem}.gz").write_bytes(gzip.compress(idx_bytes(array), 1, mtime=0))
    return root
