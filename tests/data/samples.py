"""A small table of synthetic rows, and ways to save and read it."""

import csv
import io
import json
import random
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pyarrow as pa

from cfl.data import loading
from cfl.data.notes import Notes
from cfl.data.options import Reading
from cfl.data.rows import SourceRows
from cfl.data.text import TextData

NAMES = ["device_id", "timestamp", "text"]
START = datetime(2024, 1, 1, tzinfo=UTC)
NANO = SimpleNamespace(tokenizer_name="scratch:nano")
WORDS = ["play", "stop", "café", "naïve", "timer", "news", "jazz", "rain", "lights", "kitchen", "7", "mum's"]
AWKWARD = ["NA", "null", "None", "007", 'say "hi", then; go', "two\nlines", "a\ttab | bar", "=1+1", "1e5"]


def sample(count=300, seed=0):
    """(device, time, text) over 10 weeks, on whole minutes."""
    draw = random.Random(seed)
    devices = ["007", "7", "NA", "null", "1e3", "zoë", "a b", "x,y"]
    texts = AWKWARD + [
        " ".join(draw.choices(WORDS, k=draw.randint(1, 5))) for _ in range(count - len(AWKWARD))
    ]
    return [
        (draw.choice(devices), START + timedelta(minutes=draw.randrange(70 * 1440)), text) for text in texts
    ]


def as_csv(rows, time=datetime.isoformat, header=NAMES, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n", **dialect})
    writer.writerows([*([header] if header else []), *((d, time(t), x) for d, t, x in rows)])
    return text.getvalue()


def as_records(rows, time=datetime.isoformat):
    return [dict(zip(NAMES, (d, time(t), x), strict=True)) for d, t, x in rows]


def as_jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def as_table(rows):
    return pa.table(list(map(list, zip(*rows, strict=True))), NAMES)


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(source, **options):
    """The (device, seconds, text) rows of a source, and the notes on them."""
    rows = SourceRows.load(loading.from_files(str(source), Reading(**options), Notes()))
    return [
        (rows.device_ids[r["device"]], r.get("time"), r["text"]) for r in rows.table.to_pylist()
    ], rows.notes


def prepared(source, model=NANO, **options):
    data = TextData(source, **{"windows": 4, **options})
    data.prepare(model)
    return data


def contents(data, part):
    """The (device, window, text) of every row in one part, sorted."""
    index = getattr(data.partition, part)
    devices, windows = index.labels()
    names = [data.partition.device_ids[device] for device in devices]
    return sorted(zip(names, windows.tolist(), data.texts(index.rows), strict=True))
