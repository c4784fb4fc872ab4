"""`compare` on three corpora, for a masked and a causal LM, and once under privacy: one table of defences.

    python -m benchmarks.defence_study --commits commits.parquet --chat chat.parquet --hours 4

The hours are shared evenly among the comparisons. The same command continues, and more hours build on the runs done.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

import cfl

CHAT = {"data.start": "2015-08-01", "data.window_length": "6w", "data.test_length": "8d"}
# A scratch model in place of configs/commits.yaml's pretrained one, which is for masked text only.
CAUSAL = {"model": "CausalLM", "model.name": "scratch:micro", "data.cut_vocabulary": False}
PRIVATE = {"clip_norm": 0.5, "epsilon": 4, "noise_cohort_size": 5000, "population": 1_000_000, "delta": 1e-7}


def comparisons(commits: Path | None, chat: Path | None) -> dict[str, list[Any]]:
    """Each one's config files and keys. A corpus that is not given is left out."""
    found: dict[str, list[Any]] = {
        "synthetic-masked": ["configs/alexa_like.yaml"],
        "synthetic-causal": ["configs/next_word.yaml"],
        "synthetic-private": ["configs/alexa_like.yaml", {"privacy": PRIVATE}],
    }
    for name, source, keys in (("commits", commits, {}), ("chat", chat, CHAT)):
        if source:
            found[f"{name}-masked"] = ["configs/commits.yaml", {"data.source": source, **keys}]
            found[f"{name}-causal"] = [*found[f"{name}-masked"], CAUSAL]
    return found


def rows(name: str, verdict: cfl.Verdict) -> Iterator[dict[str, Any]]:
    """Each candidate against no defence, in nats. Only the finalists have test figures."""
    for each in verdict.candidates:
        row = {"comparison": name, "forgetting": verdict.forgetting, "candidate": each["name"]}
        row |= {"status": each["status"], "seeds": each.get("seeds"), "settings": each.get("settings")}
        row |= {f"validation_{part}": value for part, value in each.get("validation", {}).items()}
        for key in ("old", "next", "against_forgetting"):
            row |= {key: found["value"], f"{key}_ci95": found["ci95"]} if (found := each.get(key)) else {}
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--commits", type=Path, help="Commit subjects from 2014 on: see scripts/git_corpus.py."
    )
    parser.add_argument("--chat", type=Path, help="Free Code Camp's public Gitter messages of 2015 and 2016.")
    parser.add_argument("--hours", type=float, default=4.0)
    parser.add_argument("--out_dir", type=Path, default=Path("runs/defence_study"))
    options = parser.parse_args()
    planned, table = comparisons(options.commits, options.chat), []
    for name, layers in planned.items():
        budget = {"minutes": 60 * options.hours / len(planned)}
        print(name, verdict := cfl.compare(layers, out_dir=options.out_dir / name, compare=budget), sep="\n")
        table += rows(name, verdict)
        pd.DataFrame(table).to_csv(options.out_dir / "defences.csv", index=False)


if __name__ == "__main__":
    main()
