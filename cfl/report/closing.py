"""The table that ends a `fit` run."""

from __future__ import annotations

from typing import Any

from cfl.runs.folder import RunFolder

BLAMED_LAYERS = 2

# heading: (the summary's key by window, its pooled key, format)
_COLUMNS = {
    "test rows": ("test_examples_by_window", "test_examples", ","),
    "FgT": ("fgt_by_window", "fgt_pooled", "+.4f"),
    "± s.e.": ("fgt_error_by_window", "fgt_pooled_error", ".4f"),
    "best checkpoint": ("best_checkpoint_by_window", "best_checkpoint", "d"),
    "final loss": ("final_loss_by_window", "final_loss", ".4f"),
}


def closing_table(folder: RunFolder) -> str:
    """FgT by window, read from a finished run folder."""
    summary = folder.summary()
    columns = [["window", *map(str, range(1, len(summary["fgt_by_window"]) + 1)), "pooled", "mean"]]
    for heading, (by_window, pooled, spec) in _COLUMNS.items():
        cells = [_cell(value, spec) for value in (*summary[by_window], summary[pooled])]
        columns.append([heading, *cells, _cell(summary["fgt_mean"], spec) if heading == "FgT" else ""])
    rows = zip(*([cell.rjust(max(map(len, column))) for cell in column] for column in columns), strict=True)
    blame = _blame(folder)
    notes = {0: "probe's FgT: layers most to blame"} | blame if blame else {}
    lines = ["  ".join([*row, notes.get(i, "")]).rstrip() for i, row in enumerate(rows)]
    lines.append(
        "\nFgT is the final loss minus the loss at the best earlier checkpoint, in nats. "
        f"Perplexity: {_cell(summary['perplexity'], '.2f')}."
    )
    return "\n".join(lines)


def _cell(value: Any, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def _blame(folder: RunFolder) -> dict[int, str]:
    """For each window: its probe's FgT, and the layer groups that raised the probe's loss most."""
    if not folder.has_table("attribution_fgt"):
        return {}
    blame = {}
    for window, groups in folder.table("attribution_fgt").groupby("probe"):
        top = groups[groups.contribution > 0].nlargest(BLAMED_LAYERS, "contribution")
        layers = ", ".join(f"{row.group} {row.contribution:+.3f}" for row in top.itertuples())
        blame[int(window)] = f"{groups.probe_fgt.iloc[0]:+.3f}: {layers or 'none'}"
    return blame
