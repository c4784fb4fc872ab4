"""`fit`: claim a run's folder, start its ranks, and run it to the end."""

from __future__ import annotations

import dataclasses
import logging
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cfl.commands.keys import FitConfig
from cfl.config.plugins import Plugin
from cfl.runs.folder import RunFolder, default_out_dir
from cfl.runtime.messages import show_messages
from cfl.runtime.signals import StopRequest

log = logging.getLogger(__name__)


def fit(config: FitConfig) -> Path:
    """Run `config`, or continue it, and return its folder. A finished run is left as it is."""
    config = with_paths_resolved(config)
    folder = RunFolder(config.out_dir or "")
    config = folder.as_begun(config)
    data = config.data.build()
    for plugin in filter(None, (config.replay, config.regularizer)):
        plugin.build()  # so that a bad argument is reported before torch has loaded
    with StopRequest(deferring=False) as stop, ExitStack() as stack:
        from cfl.commands.assembly import Assembly
        from cfl.runtime.arithmetic import repeatable
        from cfl.runtime.ranks import Ranks
        from cfl.runtime.watchdog import launched

        ranks = Ranks(config.fabric)
        stack.enter_context(repeatable())
        stack.enter_context(launched(ranks, folder.note_failure))
        if ranks.is_rank_zero:
            stack.enter_context(folder.claimed(config))
        else:
            show_messages(logging.ERROR)
        finished = ranks.broadcast(folder.finished)
        run = Assembly(config, data, ranks, folder)
        if finished:
            log.info(
                f"{folder.path} already holds this run, finished. To repeat it, choose another --out_dir."
            )
        else:
            run.complete(stop)
        if ranks.is_rank_zero and log.isEnabledFor(logging.INFO):
            from cfl.report.closing import closing_screen

            print(f"\n{closing_screen(folder)}", flush=True)
        for warning in folder.summary()["warnings"] if ranks.is_rank_zero else ():
            log.warning(warning)
    return folder.path


def with_paths_resolved(config: FitConfig) -> FitConfig:
    """Make input paths absolute, so that config.yaml repeats the run from anywhere, and settle `out_dir`."""

    def absolute(plugin: Plugin, *names: str) -> Plugin:
        given = {name: plugin.arguments.get(name) for name in names if plugin.class_path in plugin.slot.names}
        found = {n: os.path.abspath(os.path.expanduser(str(p))) for n, p in given.items() if _is_local(n, p)}
        recorded = None if plugin.recorded is None else {**plugin.recorded, **found}
        return dataclasses.replace(plugin, arguments={**plugin.arguments, **found}, recorded=recorded)

    data, model = absolute(config.data, "source", "root", "tokenizer"), absolute(config.model, "name")
    config = dataclasses.replace(config, data=data, model=model)
    return dataclasses.replace(config, out_dir=config.out_dir or str(default_out_dir("fit", config)))


def _is_local(key: str, value: Any) -> bool:
    if not isinstance(value, str) or not value.strip():
        return False
    if key in ("name", "tokenizer"):  # or else a hub name
        return os.path.isdir(os.path.expanduser(value))
    return value != "synthetic" and not value.startswith("hf:") and "://" not in value
