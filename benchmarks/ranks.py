"""How much faster is a round on two ranks than on one, with one thread each?

    python -m benchmarks.ranks [flags of cfl fit]

Two `cfl fit` commands take turns, round by round, so that a machine whose speed drifts slows both alike.
They train the same cohorts. The times are the wall times that the runs record, less the first round.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import cfl

RUN = [
    "--model.name=scratch:tiny",
    "--warmup.epochs=0",
    "--data.windows=1",
    "--data.max_test_examples=100",
    "--federated.cohort_size=200",
    "--federated.rounds_per_window=21",
    "--fabric.accelerator=cpu",
    "--wandb.mode=disabled",
    "--callbacks=[benchmarks.ranks.TakeTurns]",
]
WAITING = "waiting for my turn"


class TakeTurns(cfl.Callback):
    """Between rounds, all ranks wait for a line on standard input."""

    def on_fit_start(self, run):
        if run.ranks.is_rank_zero:
            print(WAITING, flush=True)
            sys.stdin.readline()
        run.ranks.broadcast(None)

    def on_round_end(self, run, result):
        self.on_fit_start(run)


def start(ranks, folder):
    flags = [*RUN, *sys.argv[1:], f"--fabric.devices={ranks}", f"--out_dir={folder}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, "-m", "cfl.cli", "fit", *flags], env=environment, **pipes)


def waits(command):
    """Block until the command waits for its turn. False if it has ended."""
    return any(WAITING in line for line in command.stdout)


def take_turn(command):
    print(file=command.stdin)
    return waits(command)


def main():
    with tempfile.TemporaryDirectory() as folder:
        with ExitStack() as stack:
            commands = [stack.enter_context(start(ranks, f"{folder}/{ranks}")) for ranks in (1, 2)]
            going = list(map(waits, commands))
            while all(going):
                going = list(map(take_turn, commands))
        if any(command.returncode for command in commands):
            sys.exit("A run failed. Its error is above.")
        one, two = (cfl.load_run(f"{folder}/{ranks}").table("rounds").seconds[1:] for ranks in (1, 2))
    low, median, high = (one / two).quantile([0.25, 0.5, 0.75])
    print(f"{len(one)} rounds: {one.mean():.3f} s on one rank and {two.mean():.3f} s on two.")
    print(f"Two are {one.sum() / two.sum():.2f}x as fast.")
    print(f"By round: median {median:.2f}, quartiles {low:.2f} and {high:.2f}.")


if __name__ == "__main__":
    main()
