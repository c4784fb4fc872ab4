"""`report`: from run folders to a folder of tables, figures and one page."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import pandas as pd

from cfl.errors import require
from cfl.report import figures, page, tables
from cfl.report.figures.style import Picture
from cfl.report.sources import LeftOut
from cfl.report.study import Study
from cfl.runs.comparison import RECORD
from cfl.runs.folder import writing_to
from cfl.runtime import files

PAGE = "index.html"
MANIFEST = ".cfl-report.json"
"""Lists the files that the report wrote. It replaces or deletes no others."""


def write_report(title: str, studies: Sequence[Study], left_out: Sequence[LeftOut], out_dir: Path) -> Path:
    """Write the report, and return the path of its page."""
    require(
        out_dir.name != "report" or not (out_dir.parent / RECORD).exists(),
        f"{out_dir} holds the verdict of cfl compare. For a report on all of its runs, choose another --out_dir.",
    )
    return write_folder(
        studies, left_out, out_dir, lambda drawn: page.render(title, studies, drawn, left_out)
    )


def write_folder(
    studies: Sequence[Study],
    left_out: Sequence[LeftOut],
    out_dir: Path,
    render: Callable[[Sequence[Sequence[Picture]]], str],
    more: Sequence[Picture] = (),
) -> Path:
    """The studies' tables and figures, `more` figures, and the page that `render` makes from the studies' figures."""
    ours = _written_before(out_dir)
    _refuse_other_files(out_dir, [PAGE], ours)
    frames = tables.all_tables(studies)
    if left_out:
        frames["left_out"] = pd.DataFrame(map(asdict, left_out))
    content = {f"tables/{name}.csv": _encoded(tables.to_csv(table)) for name, table in frames.items()}

    several = sum(study.command == "fit" for study in studies) > 1
    pictures = [
        figures.draw(study, f"_{number}" if several and study.command == "fit" else "")
        for number, study in enumerate(studies, 1)
    ]
    for picture in (picture for drawn in (more, *pictures) for picture in drawn):
        content |= {f"figures/{picture.name}.png": picture.png, f"figures/{picture.name}.pdf": picture.pdf}
    content[PAGE] = _encoded(render(pictures))
    _replace(out_dir, content, ours)
    return out_dir / PAGE


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "replace")  # a folder's name need not be valid Unicode


def _written_before(out_dir: Path) -> set[str]:
    require(
        out_dir.is_dir() or not os.path.lexists(out_dir), f"--out_dir {out_dir} is a file. Choose a folder."
    )
    present = [
        PAGE,
        *(f"{part}/{path.name}" for part in ("tables", "figures") for path in out_dir.glob(f"{part}/*")),
    ]
    with suppress(OSError, ValueError, TypeError):
        return set(json.loads((out_dir / MANIFEST).read_bytes())) & set(present)
    return set()


def _refuse_other_files(out_dir: Path, names: Sequence[str], ours: set[str]) -> None:
    for name in names:
        require(
            name in ours or not os.path.lexists(out_dir / name),
            f"{out_dir / name} exists, and cfl report did not write it. Move it, or choose another --out_dir.",
        )


def _replace(out_dir: Path, content: Mapping[str, bytes], ours: set[str]) -> None:
    _refuse_other_files(out_dir, list(content), ours)
    with writing_to(out_dir):
        files.write_text(out_dir / MANIFEST, json.dumps(sorted(ours | set(content))))
        for name, data in content.items():
            with files.atomic(out_dir / name) as path:
                path.write_bytes(data)
        for name in ours - set(content):
            (out_dir / name).unlink(missing_ok=True)
        files.write_text(out_dir / MANIFEST, json.dumps(sorted(content)))
