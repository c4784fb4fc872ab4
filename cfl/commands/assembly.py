"""One run, put together from its config."""

from __future__ import annotations

import copy
import logging
from functools import partial

from cfl.callbacks.base import Callback, LiveRun
from cfl.callbacks.dispatch import notify
from cfl.callbacks.progress import Progress
from cfl.commands.keys import FitConfig
from cfl.commands.model import build_engine, build_task
from cfl.commands.parts import build_parts
from cfl.data.base import FederatedData
from cfl.errors import require
from cfl.federated.loop import Simulation
from cfl.federated.results import summarize, write_results
from cfl.federated.saving import Saver
from cfl.federated.warmup import Warmup
from cfl.federated.warmup_training import WarmupCheckpoint
from cfl.runs.folder import RunFolder
from cfl.runtime.files import fingerprint
from cfl.runtime.ranks import Ranks
from cfl.runtime.signals import StopRequest

log = logging.getLogger(__name__)


class Assembly:
    def __init__(self, config: FitConfig, data: FederatedData, ranks: Ranks, folder: RunFolder) -> None:
        self.config, self.ranks, self.folder = config, ranks, folder
        settings, parts, dtype = config.federated, build_parts(config), ranks.precision()[0]
        begun = (folder.record().get("model") or {}) if folder.has_results else {}
        task = build_task(config, data, ranks.device, dtype, begun.get("revision"))
        ranks.broadcast_module(task)
        model = task.describe()
        require(
            folder.finished or not begun or begun.get("base_checksum") == model.get("base_checksum"),
            f"The weights of --model.name {model.get('name')} have changed since the run in {folder.path} began. "
            "Put the old ones back to continue that run, or choose another --out_dir.",
        )
        engine, reason = build_engine(config, task, data, parts, ranks)
        log.info(f"Engine: {engine.name} ({reason}).")
        # A copy, since callbacks see the config.
        self.simulation = Simulation(copy.copy(settings), config.seed, engine, parts, ranks)
        self.simulation.state.callbacks = self.callbacks = self._callbacks()
        if ranks.is_rank_zero:
            facts = {"data": data.describe(), "engine": {"name": engine.name, "reason": reason}}
            facts["hardware"] = ranks.announce()
            folder.begin("fit", config, data.fingerprint, task=task.kind, model=model, **facts)

    def complete(self, stop: StopRequest) -> None:
        """Warm up or continue, train, and write the results."""
        config, ranks, folder, simulation = self.config, self.ranks, self.folder, self.simulation
        state, task, data = simulation.state, simulation.engine.task, simulation.engine.data
        run = LiveRun(config, data, task.network(), simulation.weights, state, ranks, folder)
        tell, error = partial(notify, self.callbacks, run), None
        saver = Saver(state, folder.path, ranks, stop, config.checkpoint.every_seconds)
        try:
            self._warm_up_or_restore(saver, stop)
            simulation.run(tell, saver)
            run.summary = summarize(simulation)
            if ranks.is_rank_zero:
                write_results(simulation, folder)
            tell("on_fit_end")
            if ranks.is_rank_zero:
                folder.finish(run.summary)
        except BaseException as caught:
            error = caught
            raise
        finally:
            tell("teardown", error)

    def _warm_up_or_restore(self, saver: Saver, stop: StopRequest) -> None:
        config, ranks, folder, engine = self.config, self.ranks, self.folder, self.simulation.engine
        warmup = Warmup(engine.task, engine.data, config.warmup, config.warmup_seed, ranks)
        path = folder.path / "checkpoints" / "warmup" / "state.safetensors"
        identity = ranks.broadcast(fingerprint([folder.record().get(key) for key in ("identity", "model")]))
        checkpoint = WarmupCheckpoint(path, identity, stop, config.checkpoint.every_seconds)
        if warmup.moves_frozen_tensors:
            warmup.run(checkpoint)
        if not saver.restore() and not warmup.moves_frozen_tensors:
            warmup.run(checkpoint)

    def _callbacks(self) -> list[Callback]:
        config = self.config
        callbacks: list[Callback] = [Progress()] if self.ranks.is_rank_zero else []
        if config.attribution.active:
            from cfl.callbacks.attribution import FederatedAttribution

            callbacks.append(FederatedAttribution(config.attribution, self.simulation))
        if config.attribution.words and self.ranks.is_rank_zero:
            from cfl.callbacks.words import ForgottenWords

            callbacks.append(ForgottenWords(self.simulation.engine, config.attribution.word_min_devices))
        callbacks += [plugin.build() for plugin in config.callbacks]
        if self.ranks.is_rank_zero and config.wandb.mode != "disabled":
            from cfl.callbacks.wandb_log import WandbLogger

            callbacks.append(WandbLogger(config.wandb))
        return callbacks
