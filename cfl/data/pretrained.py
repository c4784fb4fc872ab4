"""What a hub name or a model's folder says of itself, before any weights are loaded."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cfl.data.sizes import scratch_size

FALLBACK_LENGTH = 512
NAMES = "Give a hub name, a folder written by save_pretrained, or a size such as scratch:tiny."


def advice(revision: str | None) -> str:
    return NAMES + (f" Check --model.revision {revision} too." if revision else "")


def adapter_base(name: str) -> tuple[str, str | None] | None:
    """If `name` is the folder of a peft adapter: its base, and that base's revision."""
    folder = Path(name)
    if not (folder / "adapter_config.json").is_file():
        return None
    if (folder / "base").is_dir():  # wherever the folder has been moved
        return str(folder / "base"), None
    config = json.loads((folder / "adapter_config.json").read_bytes())
    return str(config.get("base_model_name_or_path")), config.get("revision")


def load_config(name: str, revision: str | None) -> Any:
    from transformers import AutoConfig

    if (base := adapter_base(name)) and not Path(name, "config.json").is_file():
        name, revision = base
    return AutoConfig.from_pretrained(name, revision=revision)


def commit_of(name: str, revision: str | None) -> str | None:
    """The commit that a hub name stands for; None for a folder."""
    from transformers.utils import cached_file

    return (
        None if Path(name).is_dir() else Path(cached_file(name, "config.json", revision=revision)).parent.name
    )


def longest_input(name: str, revision: str | None = None) -> int:
    """The most tokens that the model takes, start and end pieces included."""
    if size := scratch_size(name):
        return size.max_positions
    try:
        config = load_config(name, revision).get_text_config()
    except (OSError, ValueError):  # a folder with a tokeniser only; a bad model name is reported by the model
        return FALLBACK_LENGTH
    positions = getattr(config, "max_position_embeddings", None) or 0
    return (positions if positions > 0 else FALLBACK_LENGTH) - _first_position(config)


def _first_position(config: Any) -> int:
    """A model whose table of positions has a row for padding, as RoBERTa's has, counts from the row after it."""
    import torch
    from transformers import AutoModel

    with suppress(ValueError), quietly(), torch.device("meta"):
        for name, layer in AutoModel.from_config(config).named_modules():
            if name.endswith("position_embeddings") and getattr(layer, "padding_idx", None) is not None:
                return layer.padding_idx + 1
    return 0


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back transformers' load report and progress bars."""
    from transformers.utils import logging as logs

    level, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if bars:
            logs.enable_progress_bar()
