"""`inspect`: what `fit` would see for a config, without training."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

from cfl.commands.inspect import advice, cost, replay, statistics
from cfl.commands.inspect.page import Inspection
from cfl.commands.keys import FitConfig
from cfl.data.text import TextData
from cfl.tasks.settings import KINDS, TransformerOptions

__all__ = ["Inspection", "inspect"]


def inspect(config: FitConfig) -> Inspection:
    """Prepare the data as `fit` would, which also fills its cache, and describe it."""
    data, strategy = config.data.build(), config.replay.build()
    is_text, kind = isinstance(data, TextData), KINDS.get(config.model.class_path)
    options = (
        TransformerOptions(**config.model.arguments)
        if is_text and kind and config.model.instance is None
        else None
    )
    model = options and SimpleNamespace(tokenizer_name=options.name, revision=options.revision, kind=kind)
    with _without_log(logging.getLogger(TextData.__module__)):  # the page holds the same lines
        data.prepare(model or config.model.build())
    lines = [(logging.INFO, data.headline()), *data.notes.lines()] if is_text else []

    load = replay.Load.of(config, data.partition.train, strategy)
    windows = statistics.by_window(data, load)
    age_mix, replay_notes = replay.age_mix(config, data.partition, strategy)
    trained_whole = options and kind == "masked_lm" and not (options.lora_rank or options.freeze)
    estimate, cost_note = cost.estimate(
        config, data, options.name if options and trained_whole else None, load
    )
    return Inspection(
        windows=windows,
        devices=statistics.by_device(data.partition),
        age_mix=age_mix,
        labels=statistics.by_label(data),
        estimate=estimate,
        notes=[line for level, line in lines if level < logging.WARNING] + replay_notes + [cost_note],
        warnings=[line for level, line in lines if level >= logging.WARNING]
        + list(advice.warnings(config, data, strategy, windows, load)),
    )


@contextmanager
def _without_log(logger: logging.Logger) -> Iterator[None]:
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before
