"""Read back an offline W&B log: a 7-byte header, then protobuf records in LevelDB's framing."""

import json
import struct
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK = 32768


def records(path):
    data, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        left = BLOCK - position % BLOCK
        if left < 7:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4) and position <= len(data):  # a whole record, or its last part
            yield Record.FromString(pending)
            pending = b""


def _items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class Logged:
    """Everything that `wandb sync FOLDER/wandb` would upload."""

    def __init__(self, folder):
        self.paths = sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"))
        self.records = [record for path in self.paths for record in records(path)]
        self.runs = [record.run for record in self.of("run")]
        self.history = [_items(record.history.item) for record in self.of("history")]
        self.config = {k: v for run in self.runs for k, v in _items(run.config.update).items()}
        self.summary = {k: v for r in self.of("summary") for k, v in _items(r.summary.update).items()}
        self.axes = {
            r.metric.glob_name: r.metric.step_metric for r in self.of("metric") if r.metric.glob_name
        }

    def of(self, kind):
        return [record for record in self.records if record.HasField(kind)]

    def series(self, x, y):
        return [(row[x], row[y]) for row in self.history if y in row]

    def table(self, key):
        (name,) = [row[f"{key}.path"] for row in self.history if f"{key}.path" in row]
        content = json.loads((self.paths[-1].parent / "files" / name).read_text())
        return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]
