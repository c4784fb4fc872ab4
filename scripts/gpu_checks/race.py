"""The speed benchmark, where a contender may be named NAME-xN to run it as N processes."""

import re
import sys
from functools import partial

from benchmarks.speed.__main__ import CONTENDERS, main
from benchmarks.speed.processes import in_processes

if __name__ == "__main__":
    for found in filter(None, map(re.compile(r"(.+)-x(\d+)").fullmatch, sys.argv)):
        CONTENDERS[found[0]] = partial(in_processes, CONTENDERS[found[1]], int(found[2]))
    main()
