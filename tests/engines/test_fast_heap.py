"""The allocator's settings hold for a whole process, so each test has its own."""

import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
START = """
import resource, numpy as np
from cfl.runtime import heap
from cfl.runtime.hardware import MB
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    np.ones(80 * MB, np.uint8)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() // MB
"""


def printed(script):
    return map(int, subprocess.check_output([sys.executable, "-c", START + script]).split())


def test_reserved_memory_is_not_faulted_in_again():
    plain, reserved, trimmed = printed("""
print(min(faults(), faults()))
heap.reserve(200 * MB)
print(min(faults(), faults()))
heap.trim(0)
print(min(faults(), faults()))
""")
    assert plain >= 40 > 5 > max(reserved, trimmed)  # 80 MB is at least 40 pages, even huge ones


def test_gaps_in_the_heap_are_given_back_only_past_the_allowance():
    within, past, intact = printed("""
heap.reserve(400 * MB)
start, blocks = resident(), [np.ones(20 * MB, np.uint8) for _ in range(10)]
del blocks[::2]
for allowance in (300, 150):
    heap.trim(allowance * MB)
    print(resident() - start)
print(int(all(block.all() for block in blocks)))
""")
    assert within == pytest.approx(200, abs=15) and past == pytest.approx(100, abs=15) and intact
