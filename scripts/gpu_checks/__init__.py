"""The parts of scripts/gpu_check. Only `checks` imports more than the standard library."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
