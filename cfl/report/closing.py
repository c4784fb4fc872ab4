"""The table that ends a `fit` run."""

from __future__ import annotations

from typing import Any

from cfl.runs.folder import RunFolder

BLAMED_LAYERS = 2


def closing_table(folder: RunFolder) -> str:
    """FgT by window, read from a finished run folder."""
    summary = folder.summary()
    blame = _blame(folder)
    header = ["window", "test rows", "FgT", "± s.e.", "best checkpoint", "final loss"]
    names = ("test_examples", "fgt", "fgt_error", "best_checkpoint", "final_loss")
    columns = zip(*(summary[f"{name}_by_window"] for name in names), strict=True)
    rows = [header, *(_row(str(window), *values) for window, values in enumerate(columns, 1))]
    pooled = ("test_examples", "fgt_pooled", "fgt_pooled_error", "best_checkpoint", "final_loss")
    rows += [
        _row("pooled", *(summary[name] for name in pooled)),
        ["mean", "", _cell(summary["fgt_mean"], "+.4f")],
    ]

    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(header))]
    notes = {0: "probe's FgT: layers most to blame"} | blame if blame else {}
    lines = [
        "  ".join(
            [*(cell.rjust(width) for cell, width in zip(row, widths, strict=False)), notes.get(i, "")]
        ).rstrip()
        for i, row in enumerate(rows)
    ]
    lines.append(
        "\nFgT is the final loss minus the loss at the best earlier checkpoint, in nats. "
        f"Perplexity: {_cell(summary['perplexity'], '.2f')}."
    )
    return "\n".join(lines)


def _row(label: str, examples: int, fgt: Any, error: Any, best: Any, loss: Any) -> list[str]:
    return [
        label,
        f"{examples:,}",
        _cell(fgt, "+.4f"),
        _cell(error, ".4f"),
        _cell(best, "d"),
        _cell(loss, ".4f"),
    ]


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
