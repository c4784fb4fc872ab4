"""Every way of saving one table gives the same rows, tokens, masks and losses."""

import bz2
import csv
import gzip
import json
import lzma
import random
import unicodedata
from datetime import datetime, timedelta, timezone
from email.utils import format_datetime
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

import cfl
from tests.data.samples import START, as_csv, as_jsonl, as_records, as_table, contents, prepared, sample, save
from tests.toy import SMALL_TEXT_RUN

ROWS = sample()
CSV, RECORDS, TABLE = as_csv(ROWS), as_records(ROWS), as_table(ROWS)
BY_NUMBER = {"device_column": "1", "time_column": "2", "text_column": "3"}
NESTED = [
    {"user": {"id": r["device_id"]}, "at": r["timestamp"], "post": {"body": r["text"]}} for r in RECORDS
]
BY_PATH = {"device_column": "user.id", "time_column": "at", "text_column": "post.body"}
CALENDAR = {"start": "2024-01-15", "window_length": "2w", "test_length": "4d"}
NEW_YORK, INDIA = ZoneInfo("America/New_York"), timezone(timedelta(hours=5.5))


def timed(time):
    return as_csv(ROWS, time)


def leaf(x):
    users = {device: {"x": [x(*row) for row in ROWS if row[0] == device]} for device, _, _ in ROWS}
    return json.dumps({"users": list(users), "user_data": users})


FILES = {
    "semicolons.csv": as_csv(ROWS, delimiter=";"),
    "tabs.tsv": as_csv(ROWS, delimiter="\t"),
    "bars.txt": as_csv(ROWS, delimiter="|"),
    "tildes.csv": (as_csv(ROWS, delimiter="~"), {"separator": "~"}),
    "declared.csv": "sep=^\n" + as_csv(ROWS, delimiter="^"),
    "quoted.csv": as_csv(ROWS, quoting=csv.QUOTE_ALL),
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.tsv": as_csv(ROWS, delimiter="\t").encode("utf-16"),
    "utf16_no_bom.csv": CSV.encode("utf-16-be"),
    "cp1252.csv": CSV.encode("cp1252"),
    "mac_roman.csv": (CSV.encode("mac_roman"), {"encoding": "mac_roman"}),
    "decomposed.csv": unicodedata.normalize("NFD", CSV),
    "no_break.csv": CSV.replace(" ", "\xa0"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "blank_rows.csv": as_csv(ROWS[:9]) + "\n,,\n  \n" + as_csv(ROWS[9:], header=None) + ",,\n\n",
    "title.csv": '"Export, 2024\nRows:,300\n\n' + CSV,
    "header_case.csv": as_csv(ROWS, header=["Device ID", " TimeStamp", "TEXT "]),
    "joined.csv": as_csv(ROWS[:100]) + as_csv(ROWS[100:]),
    "no_header.csv": (as_csv(ROWS, header=None), BY_NUMBER),
    "no_header_title.csv": ("Export 2024\n" + as_csv(ROWS, header=None, delimiter=";"), BY_NUMBER),
    "ignored_header.csv": (as_csv(ROWS, header=["who", "when", "what"]), BY_NUMBER),
    "counted_header.csv": (as_csv(ROWS, header=[0, 1, 2]), BY_NUMBER),
    "unsorted.csv": as_csv(random.Random(1).sample(ROWS, len(ROWS))),
    "a.csv.gz": gzip.compress(CSV.encode()),
    "a.csv.zst": pa.compress(CSV.encode(), "zstd", asbytes=True),
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "a.jsonl.xz": lzma.compress(as_jsonl(RECORDS).encode()),
    "no_suffix": as_jsonl(RECORDS),
    "lines.json": as_jsonl(RECORDS),
    "utf16.jsonl": as_jsonl(RECORDS).encode("utf-16"),
    "nested.jsonl": (as_jsonl(NESTED), BY_PATH),
    "lists.jsonl": (as_jsonl([list(record.values()) for record in RECORDS]), BY_NUMBER),
    "array.json": json.dumps(RECORDS),
    "nested.json": (json.dumps(NESTED, indent=2), BY_PATH),
    "wrapped.json": json.dumps({"count": 300, "results": RECORDS}),
    "jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "dict_of_lists.json": json.dumps(pa.Table.from_pylist(RECORDS).to_pydict()),
    **{
        f"pandas_{orient}.json": TABLE.to_pandas().to_json(orient=orient, date_format="iso")
        for orient in ("columns", "index", "split", "table")
    },
    "leaf_sent140.json": leaf(lambda d, t, x: ["1", f"{t:%a %b %d %H:%M:%S} UTC {t.year}", "NO_QUERY", d, x]),
    "leaf_reddit.json": (
        leaf(lambda d, t, x: {"body": x, "created_utc": t.timestamp()}),
        {"text_column": "body", "time_column": "created_utc"},
    ),
    "naive.csv": timed(lambda t: f"{t:%Y-%m-%d %H:%M}"),
    "fractions.csv": timed(lambda t: f"{t:%Y-%m-%dT%H:%M}:59.999999999Z"),
    "offset.csv": timed(lambda t: t.astimezone(INDIA).isoformat()),
    "daylight.csv": timed(lambda t: t.astimezone(NEW_YORK).isoformat()),
    "seconds.csv": timed(lambda t: int(t.timestamp())),
    "milliseconds.jsonl": as_jsonl(as_records(ROWS, lambda t: int(t.timestamp()) * 1000)),
    "mail.csv": timed(lambda t: format_datetime(t.astimezone(NEW_YORK))),
    "twitter.csv": timed(lambda t: f"{t:%a %b %d %H:%M:%S %z %Y}"),
    "day_first.csv": timed(lambda t: f"{t:%d.%m.%Y %H:%M}"),
    "month_first.csv": timed(lambda t: f"{t.month}/{t.day}/{t:%y %I:%M %p}"),
    "serial.csv": timed(lambda t: f"{t.timestamp() / 86400 + 25569:.6f}".replace(".", ",")),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return prepared(save(tmp_path_factory.mktemp("clean") / "clean.csv", CSV))


def assert_same(data, clean):
    assert data.partition.device_ids == clean.partition.device_ids
    for part in ("train", "test"):
        assert contents(data, part) == contents(clean, part)
    rows = np.arange(len(ROWS))
    ours, theirs = data.table.packed(rows, None), clean.table.packed(rows, None)
    assert (ours.input_ids == theirs.input_ids).all() and (ours.labels == theirs.labels).all()
    assert data.fingerprint == clean.fingerprint


def write(folder, name):
    content, options = FILES[name] if isinstance(FILES[name], tuple) else (FILES[name], {})
    return save(folder / name, content), options


def test_the_clean_file_keeps_every_value_as_text(clean):
    assert clean.partition.device_ids == sorted({device for device, _, _ in ROWS})
    assert sorted(clean.texts(np.arange(len(ROWS)))) == sorted(text for _, _, text in ROWS)


@pytest.mark.parametrize("name", FILES)
def test_text_files(name, clean, tmp_path):
    path, options = write(tmp_path, name)
    assert_same(prepared(path, **options), clean)


def test_parquet_and_arrow(clean, tmp_path):
    naive = TABLE.set_column(1, "timestamp", TABLE["timestamp"].cast(pa.timestamp("ns")))
    pq.write_table(
        naive.set_column(0, "device_id", TABLE["device_id"].dictionary_encode()), tmp_path / "a.parquet"
    )
    pq.write_table(
        TABLE, tmp_path / "spark.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    pq.write_table(pa.Table.from_pylist(NESTED), tmp_path / "nested.parquet")
    feather.write_feather(TABLE, tmp_path / "a.feather")
    for name in ("a.parquet", "spark.parquet", "a.feather"):
        assert_same(prepared(tmp_path / name), clean)
    assert_same(prepared(tmp_path / "nested.parquet", **BY_PATH), clean)


def test_folders_and_globs(clean, tmp_path):
    pq.write_to_dataset(TABLE, tmp_path / "by [device]", partition_cols=["device_id"])
    save(tmp_path / "by [device]" / "_SUCCESS", "")
    assert_same(prepared(tmp_path / "by [device]"), clean)
    save(tmp_path / "mixed" / "a" / "1.csv", as_csv(ROWS[:100], lambda t: int(t.timestamp())))
    save(tmp_path / "mixed" / "2.jsonl.gz", gzip.compress(as_jsonl(RECORDS[100:]).encode()))
    save(tmp_path / "mixed" / "README.md", "About")
    assert_same(data := prepared(tmp_path / "mixed"), clean)
    assert "README.md" in data.describe()["warnings"][0]
    assert_same(prepared(f"{tmp_path}/mixed/**/[12].*"), clean)


def test_tables_from_python(clean):
    frame = TABLE.to_pandas()
    mixed = frame.astype({"device_id": object, "timestamp": object})
    mixed.loc[frame.device_id == "7", "device_id"] = 7
    mixed.loc[::2, "timestamp"] = [time.astimezone(INDIA) for _, time, _ in ROWS[::2]]
    for table in (TABLE, frame, frame.set_index("timestamp"), frame.astype({"device_id": "category"}), mixed):
        assert_same(prepared(table), clean)


def test_datasets(clean, tmp_path, monkeypatch):
    import datasets

    whole = datasets.Dataset(as_table(ROWS + sample(50, seed=1))).select(range(len(ROWS))).shuffle(seed=0)
    halves = datasets.DatasetDict(train=whole.select(range(200)), test=whole.select(range(200, 300)))
    whole.save_to_disk(tmp_path / "whole", num_shards=2)
    halves.save_to_disk(tmp_path / "halves")
    for source in (whole, halves, tmp_path / "whole", tmp_path / "halves", f"hf:{tmp_path / 'halves'}"):
        assert_same(prepared(source), clean)

    hub = {("team/chat",): datasets.load_from_disk(tmp_path / "halves"), ("team/chat", "en"): halves}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub[name])
    assert_same(prepared("hf:team/chat"), clean)
    assert_same(prepared("hf:team/chat:en"), clean)
    held_out = contents(prepared("hf:team/chat", split_column="split"), "test")
    assert held_out and {text for _, _, text in held_out} <= set(halves["test"]["text"])
    with pytest.raises(cfl.CflError, match=r"Cannot load --data\.source hf:team/other"):
        prepared("hf:team/other")


def ready_made():
    days = [(time - START).days for _, time, _ in ROWS]
    splits = ["Test" if day >= 14 and day % 14 >= 10 else "train" for day in days]
    table = TABLE.drop_columns("timestamp").append_column("period", pa.array([day // 14 for day in days]))
    return table.append_column("part", pa.array(splits)), {"window_column": "period", "split_column": "part"}


def test_ready_made_windows_equal_timestamps():
    table, columns = ready_made()
    assert_same(prepared(table, **columns), prepared(TABLE, **CALENDAR))


def test_a_run_gives_the_same_loss_matrix(tmp_path):
    def losses(name, source, options):
        settings = {key: value for key, value in SMALL_TEXT_RUN.items() if not key.startswith("data.")}
        data = {"source": str(source), "windows": 4, **options}
        return cfl.fit(settings | {"data": data, "out_dir": str(tmp_path / "runs" / name)}).table("losses")

    expected = losses("clean", save(tmp_path / "clean.csv", CSV), CALENDAR)
    for name in ("utf16.tsv", "unsorted.csv", "leaf_reddit.json"):
        path, options = write(tmp_path, name)
        assert losses(name, path, options | CALENDAR).equals(expected)
    table, columns = ready_made()
    pq.write_table(table, tmp_path / "ready.parquet")
    assert losses("ready", tmp_path / "ready.parquet", columns).equals(expected)
    edited = as_csv([*ROWS, ("007", datetime(2024, 3, 10), "one more row")])
    assert not losses("edited", save(tmp_path / "clean.csv", edited), CALENDAR).equals(expected)
