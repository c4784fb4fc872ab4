"""Build a corpus for `cfl fit` from the commit subjects of local git repositories. An author is a device.

    python scripts/git_corpus.py ~/src/rails ~/src/symfony --out commits.parquet

The rows are pseudonymised, not anonymous: cleaning is by pattern, so some names remain, and any subject
can be looked up in its repository.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from scipy.cluster.hierarchy import DisjointSet

from cfl.errors import CflError, require
from cfl.runtime.files import atomic

MIN_WORDS, MAX_WORDS = 4, 30
EARLIEST = 315_532_800  # 1980; earlier dates come from clocks that were never set
LONGEST_NAME = 5  # words
BOT = re.compile(r"\[bot\]|\bbot\b|dependabot|renovate|github-actions", re.IGNORECASE)
MERGE = re.compile(r"merged? (branch|pull request|remote|tag|commit)\b", re.IGNORECASE)
PRIVATE = re.compile(
    r"""\S+://\S+ | \bwww\.\S+                                   # URLs
    | \S*@\S+                                                    # e-mail addresses and handles
    | \b\w+(-\w+)?-by:.*                                         # Signed-off-by: and the like
    | \b(thanks|thx|kudos|(patch|reported|suggested|contributed)\ (by|from))\b.*
    | (?<=\s)\[[^\]]*\]\W*$ | \[(ci[ -]skip|skip[ -]ci)\]        # closing credits, and tags
    | \(\#\d+\)\s*$""",
    re.IGNORECASE | re.VERBOSE,
)


class Commit(NamedTuple):
    seconds: int
    name: str
    email: str
    subject: str


def read_commits(repository: Path) -> list[Commit]:
    """The commits that lead to HEAD, merges aside."""
    log = [
        "log",
        "-z",
        "--no-merges",
        "--no-show-signature",
        "--encoding=UTF-8",
        "--format=%at%n%aN%n%aE%n%s",
    ]
    try:
        done = subprocess.run(["git", "-C", str(repository), *log], capture_output=True)
    except OSError as error:
        raise CflError(f"Cannot run git: {error.strerror}. Install it.") from error
    require(done.returncode == 0, f"Cannot read {repository}: {done.stderr.decode(errors='replace').strip()}")
    records = [record.split("\n", 3) for record in done.stdout.decode(errors="replace").split("\0") if record]
    return [Commit(int(at or 0), name, email.lower(), subject) for at, name, email, subject in records]


def words(text: str) -> tuple[str, ...]:
    return tuple(word.casefold() for word in re.findall(r"\w+", text))


def identities(commit: Commit) -> list[object]:
    """What makes two commits one author's: an e-mail address, or a name of two words or more."""
    name = words(commit.name)
    return [key for key in (commit.email, name if len(name) > 1 else None) if key] or [name]


def clean(subject: str, full_names: set[tuple[str, ...]]) -> str:
    """`subject` without addresses, credits, or the full name of any author."""
    text = PRIVATE.sub(" ", subject)
    found = list(re.finditer(r"\w+", text))
    folded, letters = words(text), list(text)
    for first in range(len(found)):
        for last in range(first + 1, min(first + LONGEST_NAME, len(found))):
            if folded[first : last + 1] in full_names:
                start, end = found[first].start(), found[last].end()
                letters[start:end] = " " * (end - start)
    return " ".join("".join(letters).split()).rstrip(" ,;:-([")


def build(commits: Sequence[Commit]) -> tuple[pa.Table, Counter[str]]:
    """The corpus in time order, and how many commits were dropped for each reason."""
    authors = DisjointSet(key for commit in commits for key in identities(commit))
    for commit in commits:
        keys = identities(commit)
        authors.merge(keys[0], keys[-1])
    full_names = {words(commit.name) for commit in commits}
    devices: dict[object, str] = {}
    rows: dict[tuple[str, int, str], None] = {}
    dropped: Counter[str] = Counter()
    for commit in sorted(commits):
        author, text = authors[identities(commit)[0]], clean(commit.subject, full_names)
        faults = {
            "by bots": BOT.search(f"{commit.name} {commit.email}"),
            "merges": MERGE.match(commit.subject),
            "with an implausible date": not EARLIEST <= commit.seconds <= time.time() + 86_400,
            "with a broken character": "\ufffd" in text,
            f"outside {MIN_WORDS} to {MAX_WORDS} words": not MIN_WORDS <= len(text.split()) <= MAX_WORDS,
            "duplicates": (devices.get(author), commit.seconds, text) in rows,
        }
        if reason := next((reason for reason, applies in faults.items() if applies), None):
            dropped[reason] += 1
        else:
            rows[devices.setdefault(author, f"d{len(devices) + 1:05d}"), commit.seconds, text] = None
    require(rows, f"None of the {len(commits)} commits is usable: {dict(dropped)}.")
    ids, seconds, texts = zip(*rows, strict=True)
    timestamps = pa.array([second * 1_000_000 for second in seconds], pa.timestamp("us", tz="UTC"))
    return pa.table({"device_id": ids, "timestamp": timestamps, "text": texts}), dropped


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("repositories", nargs="+", type=Path, help="clones with their whole history")
    parser.add_argument("--out", required=True, type=Path, help="the Parquet file to write")
    arguments = parser.parse_args(argv)
    try:
        require(not arguments.out.exists(), f"{arguments.out} exists. Delete it, or choose another --out.")
        table, dropped = build([c for repository in arguments.repositories for c in read_commits(repository)])
        with atomic(arguments.out) as path:
            pq.write_table(table, path, compression="zstd")
    except CflError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    first, last = (table["timestamp"][row].as_py().date() for row in (0, -1))
    print(
        f"{arguments.out}: {len(table):,} rows, {len(table['device_id'].unique()):,} authors, {first} to {last}."
    )
    print("Dropped:", ", ".join(f"{count:,} {reason}" for reason, count in dropped.most_common()) or "none")
    return 0


if __name__ == "__main__":
    sys.exit(main())
