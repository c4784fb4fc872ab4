"""The run folder: the record that reports and W&B are views of. docs/run-folder.md lists its files."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import platform
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import yaml
from filelock import FileLock, Timeout

from cfl import __version__
from cfl.config import flatten, to_yaml
from cfl.config.defaults import Keys, completed, dotted
from cfl.errors import CflError, Interrupted, require
from cfl.runtime import files
from cfl.runtime.messages import describe

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 2

# A run may continue with these keys changed: they say where it runs and beside what, not what it computes.
FREE_KEYS = ("out_dir", "baseline", "wandb.", "fabric.devices", "fabric.num_nodes")

SOURCE = "data.source"
CONTINUATION = "continuation"

# Defaults that have changed, by the last format that had them. A run that began with one keeps it.
FORMER_DEFAULTS = {1: {"attribution.probe_size": 256}}

OUTPUTS = (
    *(f"{name}.parquet" for name in ("losses", "*_losses", "rounds", "buffers", "accuracy", "attribution*")),
    *(f"{name}.parquet" for name in ("score_*", "words", "groups")),
    "model",
    "model.safetensors",
    "tokenizer",
    "base",
    "models/window_[0-9]*",
    f"{CONTINUATION}/*.safetensors",
)

Status = Literal["new", "running", "stopped", "failed", "finished"]
Config = TypeVar("Config")


def identity(keys: Keys) -> dict[str, Any]:
    """The dotted keys that make a run the run that it is."""
    return {key: value for key, value in _binding(keys.values).items() if not keys.at_default(key)}


def default_out_dir(command: str, config: Any) -> Path:
    """A folder named after the config, so that the same command finds the same run again."""
    keys = Keys.of(config)
    named = Path("runs") / f"{command}-{files.fingerprint(identity(keys))[:8]}"
    # Format 1 derived the name from every key, and a change of default moves it too.
    for path in [] if named.exists() else sorted(named.parent.glob(f"{command}-{'[0-9a-f]' * 8}")):
        with suppress(CflError, OSError):
            if RunFolder(path).has_results and not RunFolder(path).changes(keys):
                return path
    return named


class RunFolder:
    """Reads and writes one run's files. Every write is atomic, and `summary.json` comes last."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    @property
    def finished(self) -> bool:
        return (self.path / "summary.json").exists()

    @property
    def has_results(self) -> bool:
        """Whether starting another run here would lose work."""
        return self.finished or any(self.path.glob("checkpoints/*.safetensors"))

    def status(self) -> Status:
        if self.finished:
            return "finished"
        if (self.path / ".lock").exists():
            try:
                with FileLock(self.path / ".lock", timeout=0):
                    pass
            except Timeout:
                return "running"
            except OSError:
                pass  # a folder that this user may only read
        return "failed" if self.failure() else "stopped" if (self.path / "run.json").exists() else "new"

    def failure(self) -> str | None:
        """Why the latest attempt failed, if it did."""
        path = self.path / "error.txt"
        return path.read_text(encoding="utf-8").strip() if path.exists() else None

    def config(self) -> dict[str, Any]:
        return self._read("config.yaml", lambda path: dict(yaml.safe_load(path.read_bytes())))

    def summary(self) -> dict[str, Any]:
        return self._read_json("summary.json")

    def record(self) -> dict[str, Any]:
        """`run.json`: the command, the run's id, library versions and facts about the data. Empty at first."""
        return self._read_json("run.json") if (self.path / "run.json").exists() else {}

    def keys(self) -> Keys:
        """The saved config, with the defaults of its time."""
        return Keys(dotted(self.config()), self.record().get("defaults", {}))

    def changes(self, keys: Keys, any_path: bool = False) -> str:
        """A line for each key in which another config would not continue this run.

        The source may have moved if its bytes are the same. `any_path` leaves that to `begin`'s check of the data.
        """
        asked = Keys({**keys.values, **self._former_defaults(keys)}, keys.defaults)
        old, new = map(_binding, completed([self.keys(), asked]))
        if differences(old, new) and not differences(old | {SOURCE: new.get(SOURCE)}, new):
            content = files.source_digest(str(new.get(SOURCE)))
            if content and (any_path or content == self.record().get("source_digest")):
                return ""
        return differences(old, new)

    def as_begun(self, config: Config) -> Config:
        """`config`, with any default that has changed since this run began put back."""
        for key, value in self._former_defaults(Keys.of(config)).items():
            config = _replaced(config, key, value)
        return config

    def has_table(self, name: str) -> bool:
        return (self.path / f"{name}.parquet").exists()

    def table(self, name: str) -> pd.DataFrame:
        import pandas as pd

        return self._read(f"{name}.parquet", pd.read_parquet)

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        with files.atomic(self.path / f"{name}.parquet") as path:
            table.to_parquet(path, index=False)

    @contextmanager
    def claimed(self, config: Any) -> Iterator[None]:
        """Hold the folder against other processes, refuse a changed config, and note the cause of a failure."""
        with writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock = FileLock(self.path / ".lock", timeout=1).acquire()
            except Timeout:
                raise CflError(
                    f"Another process is running in {self.path}. Wait for it, stop it, or choose another --out_dir. "
                    f"If none is, this file system keeps the locks of killed jobs: delete {self.path / '.lock'}."
                ) from None
        with lock:
            self._refuse_other_runs(config)
            files.remove(self.path / "error.txt")
            try:
                yield
            except Interrupted:
                raise
            except Exception as error:
                self.note_failure(describe(error))
                raise

    def note_failure(self, cause: str) -> None:
        if not self.finished:
            with suppress(CflError):
                files.write_text(self.path / "error.txt", cause + "\n")

    def begin(self, command: str, config: Any, data_fingerprint: str, **facts: Any) -> None:
        """Write `run.json` and `config.yaml`, or, for a run that has results, refuse changed data."""
        before, keys = self.record(), Keys.of(config)
        if self.has_results:
            changes = differences(flatten(before.get("data", {})), flatten(_plain(facts.get("data", {}))))
            require(
                before["data_fingerprint"] == data_fingerprint,
                f"The data has changed since the run in {self.path} began:\n"
                f"  fingerprint: {before['data_fingerprint']} -> {data_fingerprint}\n{changes}"
                "Put the old data back to continue that run, or choose another --out_dir.",
            )
            self._follow_source(keys.values.get(SOURCE))
            return
        tag = files.fingerprint([identity(keys), data_fingerprint])
        libraries = ("torch", "lightning", "transformers", "numpy")
        record = {
            "command": command,
            "id": before["id"] if before.get("identity") == tag else uuid.uuid4().hex[:12],
            "identity": tag,
            "versions": {"cfl": __version__, "python": platform.python_version()}
            | {name: metadata.version(name) for name in libraries},
            "data_fingerprint": data_fingerprint,
            "source_digest": files.source_digest(str(keys.values.get(SOURCE))),
        }
        for leftover in self._outputs():  # from an attempt that failed as it was finishing
            files.remove(leftover)
        self._write_json("run.json", record | facts | {"defaults": keys.defaults})
        files.write_text(self.path / "config.yaml", to_yaml(config))

    def finish(self, summary: Mapping[str, Any]) -> None:
        """Mark the run as finished, and delete the checkpoints that it no longer needs."""
        self._write_json("summary.json", summary)
        files.remove(self.path / "checkpoints")

    def _refuse_other_runs(self, config: Any) -> None:
        if "identity" not in self.record():
            for path in self._outputs("run.json", "config.yaml", "summary.json", "checkpoints"):
                raise CflError(
                    f"{self.path} holds {path.name} but is not a cfl run folder. Choose another --out_dir."
                )
        elif self.has_results:
            changes = self.changes(Keys.of(config), any_path=True)
            require(
                not changes,
                f"{self.path} holds {'a finished' if self.finished else 'an unfinished'} run with another "
                f"config:\n{changes}Choose another --out_dir, or delete that folder to start again.",
            )

    def _follow_source(self, source: Any) -> None:
        """Let an unfinished run's config.yaml name the place that its source has moved to."""
        if not self.finished and self.keys().values.get(SOURCE, source) != source:
            saved = self.config()
            saved["data"].get("init_args", saved["data"])["source"] = source
            files.write_text(
                self.path / "config.yaml", yaml.safe_dump(saved, sort_keys=False, allow_unicode=True)
            )

    def _former_defaults(self, keys: Keys) -> dict[str, Any]:
        version = self.record().get("format_version", math.inf) if self.has_results else math.inf
        return {
            key: value
            for last, former in FORMER_DEFAULTS.items()
            for key, value in former.items()
            if version <= last and keys.at_default(key) and self.keys().values.get(key) == value
        }

    def _outputs(self, *more: str) -> list[Path]:
        """The tables and the model that are in the folder, and any of `more`."""
        return [path for name in (*OUTPUTS, *more) for path in self.path.glob(name)]

    def _write_json(self, name: str, content: Mapping[str, Any]) -> None:
        text = json.dumps(_plain({"format_version": FORMAT_VERSION, **content}), indent=2, ensure_ascii=False)
        files.write_text(self.path / name, text + "\n")

    def _read_json(self, name: str) -> dict[str, Any]:
        content = self._read(name, lambda path: dict(json.loads(path.read_bytes())))
        require(
            content.get("format_version", 0) <= FORMAT_VERSION,
            f"{self.path} was written in format {content.get('format_version')} by a newer cfl. Upgrade cfl.",
        )
        return content

    def _read(self, name: str, reader: Any) -> Any:
        path = self.path / name
        require(path.exists(), f"{path} does not exist. Check the path, and that the run has finished.")
        try:
            return reader(path)
        except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
            raise CflError(f"{path} is damaged ({error}). Restore it, or repeat the run.") from error


@contextmanager
def writing_to(out_dir: Path) -> Iterator[None]:
    """Report a failure to write as a fault of `--out_dir`."""
    try:
        yield
    except OSError as error:
        raise CflError(f"Cannot write to --out_dir {out_dir}: {error.strerror}. Choose another.") from error


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """A line for each key whose value differs."""
    changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return "".join(f"  {key}: {json.dumps(old.get(key))} -> {json.dumps(new.get(key))}\n" for key in changed)


def _binding(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not key.startswith(FREE_KEYS)}


def _replaced(config: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    return dataclasses.replace(
        config, **{name: _replaced(getattr(config, name), rest, value) if rest else value}
    )


def _plain(value: Any) -> Any:
    """`value` as strict JSON can hold it: a missing number is null."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
