import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cfl.data import loading
from cfl.data.notes import Notes
from cfl.data.options import Reading
from cfl.data.rows import SourceRows

COLUMNS = {
    "device_id": ["b", "a", "b", "a"],
    "timestamp": ["2024-01-01", "2024-01-02", "2024-01-03", "2024-01-04"],
    "text": ["one", "two", "three", "four"],
}


def load(path, **reading):
    return SourceRows.load(loading.from_files(str(path), Reading(**reading), Notes()))


def save(folder, kind, stars):
    columns, path = {**COLUMNS, "stars": stars}, folder / f"rows.{kind}"
    rows = list(zip(*columns.values(), strict=True))
    if kind == "parquet":
        pq.write_table(pa.table(columns), path)
    elif kind == "jsonl":
        path.write_text("\n".join(json.dumps(dict(zip(columns, row, strict=True))) for row in rows))
    else:
        lines = [columns, *(["" if cell is None else str(cell) for cell in row] for row in rows)]
        path.write_text("\n".join(map(",".join, lines)))
    return path


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_labels_and_groups_are_numbered_and_a_missing_one_keeps_its_row(tmp_path, kind):
    path = save(tmp_path, kind, [3, None, 3.0, 1.5])
    rows = load(path, label_column="stars", group_column="device_id")
    assert (rows.label_names, rows.column("label").tolist()) == (["1.5", "3"], [1, -1, 1, 0])
    assert (rows.group_names, rows.column("group").tolist()) == (["a", "b"], [1, 0, 1, 0])
    plain = load(path)
    assert plain.column("hash").tolist() == rows.column("hash").tolist()
    assert (plain.label_names, plain.column("label")) == ([], None)


def test_chosen_texts_come_in_order_across_batches(tmp_path):
    for kind in ("csv", "jsonl"):
        save(tmp_path, kind, [1] * 4)
    batches = load(tmp_path).texts(np.array([7, 1, 4, 5, 6]))
    assert [batch.to_pylist() for batch in batches] == [["two"], ["one", "two", "three", "four"]]


def test_a_label_column_may_be_wholly_empty(tmp_path):
    rows = load(save(tmp_path, "csv", [None] * 4), label_column="stars")
    assert (rows.label_names, rows.column("label").tolist()) == ([], [-1] * 4)
