"""`checkpoint.keep_windows`: the model after each window, and all that a later run needs in order to go on."""

from __future__ import annotations

from cfl.callbacks.base import Callback, LiveRun
from cfl.data.growth import outline
from cfl.federated.loop import Simulation
from cfl.federated.warmup import Warmup
from cfl.runs.kept import Kept, weights_name


class KeepWindows(Callback):
    """A saved model may be merged, widened or renamed. So the weights are also kept just as they were evaluated."""

    def __init__(self, simulation: Simulation, warmup: Warmup, kept: Kept) -> None:
        self.simulation, self.warmup, self.kept = simulation, warmup, kept

    def on_fit_start(self, run: LiveRun) -> None:
        if not run.state.rounds:
            self.kept.save(weights_name(0), self.simulation.served(run.weights.flat()))

    def on_window_end(self, run: LiveRun, window: int) -> None:
        with self.simulation.serving():
            self.kept.save(weights_name(window), run.weights.flat())
            self.simulation.engine.task.save_window(self.kept.model(window), run.data)

    def on_fit_end(self, run: LiveRun) -> None:
        state = run.state.state_dict()
        state["parts"] |= {"losses": {}, "validation": {}}  # the later run scores every checkpoint again
        warmed = self.warmup.tensors if self.warmup.moves_frozen_tensors else None
        self.kept.save("state", state | {"warmed": warmed})
        self.kept.save("data", outline(run.data))
