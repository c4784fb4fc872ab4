"""`fit`: put the parts of a run together, run it, and write its folder."""

from __future__ import annotations

import copy
import dataclasses
import logging
import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cfl.commands.keys import FitConfig
from cfl.config.plugins import Plugin
from cfl.defences.regularizer import Regularizer
from cfl.defences.replay import ReplayStrategy
from cfl.defences.strategies import NoReplay
from cfl.errors import require
from cfl.report.closing import closing_table
from cfl.runs.folder import RunFolder, default_out_dir
from cfl.runtime import rng
from cfl.runtime.messages import show_messages
from cfl.runtime.signals import StopRequest

if TYPE_CHECKING:
    from cfl.callbacks.base import Callback
    from cfl.federated.loop import Simulation
    from cfl.runtime.ranks import Ranks

log = logging.getLogger(__name__)


def fit(config: FitConfig) -> Path:
    """Run `config`, or continue it, and return its folder. A finished run is left as it is."""
    config = with_paths_resolved(config)
    folder = RunFolder(config.out_dir or "")
    data, defences = config.data.build(), _defences(config)
    with StopRequest(deferring=False) as stop, ExitStack() as stack:
        from cfl.runtime.modes import repeatable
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
        run = _setup(config, data, defences, ranks, folder, stop)
        if finished:
            log.info(
                f"{folder.path} already holds this run, finished. To repeat it, choose another --out_dir."
            )
        else:
            _complete(run)
        if ranks.is_rank_zero and log.isEnabledFor(logging.INFO):
            print(f"\n{closing_table(folder)}\nRun folder: {folder.path}", flush=True)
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


def _defences(config: FitConfig) -> tuple[ReplayStrategy, Regularizer | None]:
    replay, regularizer = config.replay.build(), config.regularizer.build() if config.regularizer else None
    if config.federated.schedule == "continual":
        return replay, regularizer
    if regularizer or type(replay) is not NoReplay:
        log.info(
            "Under the static schedule each device holds all of its data: replay and regularizer are off."
        )
    return NoReplay(), None


def _setup(
    config: FitConfig,
    data: Any,
    defences: tuple[ReplayStrategy, Regularizer | None],
    ranks: Ranks,
    folder: RunFolder,
    stop: StopRequest,
) -> Simulation:
    from cfl.callbacks.attribution import server_rate
    from cfl.engines.base import LocalTraining
    from cfl.engines.select import select_engine
    from cfl.federated.loop import Simulation
    from cfl.runtime.modes import seeded

    settings, callbacks = config.federated, _callbacks(config, ranks)
    replay, regularizer = defences
    with seeded(rng.key(config.warmup_seed, "initial weights"), ranks.device):
        model = copy.deepcopy(config.model.build())  # never train a caller's object
        data.prepare(model)
        if hasattr(model, "setup_data"):
            model.setup_data(data)
    require(
        len(data.partition.train), "No window has training rows. Check --data.start and --data.window_length."
    )
    require(len(data.partition.test), "No window has test rows. Check --data.start and --data.test_length.")

    dtype, autocast, loss_scale = ranks.precision()
    model.to(ranks.device, dtype)
    ranks.broadcast_module(model)
    training = LocalTraining(settings.client_lr, settings.client_clip_norm, regularizer, autocast, loss_scale)
    engine, reason = select_engine(
        settings.engine,
        model,
        data,
        training,
        eval_batch_size=settings.eval_batch_size,
        memory_budget_mb=settings.memory_budget_mb,
    )
    log.info(f"Engine: {engine.name} ({reason}).")
    run = Simulation(config, engine, replay, callbacks, ranks, folder, stop)
    if config.attribution.by_device:
        server_rate(run.state.server.optimizer)
    if ranks.is_rank_zero:
        facts = {"data": data.describe(), "engine": {"name": engine.name, "reason": reason}}
        folder.begin("fit", config, data.fingerprint, **facts)
    return run


def _callbacks(config: FitConfig, ranks: Ranks) -> list[Callback]:
    from cfl.callbacks.progress import Progress

    callbacks: list[Callback] = [Progress()] if ranks.is_rank_zero else []
    if config.attribution.enabled or config.attribution.by_device:
        from cfl.callbacks.attribution import FederatedAttribution

        callbacks.append(FederatedAttribution(config.attribution))
    callbacks += [plugin.build() for plugin in config.callbacks]
    if ranks.is_rank_zero and config.wandb.mode != "disabled":
        from cfl.callbacks.wandb_log import WandbLogger

        callbacks.append(WandbLogger(config.wandb))
    return callbacks


def _complete(run: Simulation) -> None:
    from cfl.federated.results import summarize, write_results
    from cfl.federated.warmup import warm_up

    config, ranks, error = run.config, run.ranks, None
    try:
        if not run.restore():
            warmed = warm_up(run.model, run.data, config.warmup, config.warmup_seed, ranks.is_rank_zero)
            run.weights.load(ranks.broadcast(warmed))
        run.run()
        run.summary = summarize(run)
        if ranks.is_rank_zero:
            write_results(run)
        run.notify("on_fit_end")
        if ranks.is_rank_zero:
            run.folder.finish(run.summary)
    except BaseException as caught:
        error = caught
        raise
    finally:
        run.notify("teardown", error)
