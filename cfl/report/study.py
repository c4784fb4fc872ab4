"""Which runs may be compared, and which are repeats of one setting.

A *population* is one exact set of rows, tokens and test masks. A *study* holds the populations that
`data.seed` draws from one data config. A *setting* holds a study's runs that differ only in their seeds.
Two runs are set against each other only within a population.
"""

from __future__ import annotations

import json
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from cfl.metrics.fgt import fgt_curves, rcp
from cfl.report import devices, strategies
from cfl.report.run import Run
from cfl.report.stats import Estimate, paired, seed_adjusted_means
from cfl.runs.folder import FREE_KEYS

SEEDS = ("seed", "data.seed", "warmup.seed")
_NO_EFFECT = (*FREE_KEYS, "checkpoint.", "federated.eval_batch_size", "federated.memory_budget_mb")
_NAMED = {
    "replay",
    "replay.size",
    "replay.p",
    "regularizer",
    "regularizer.mu",
    "federated.schedule",
    "scenario",
}
"""The keys that a strategy's label spells out."""


@dataclass(eq=False)
class Setting:
    """One config, with one run for each seed."""

    config: dict[str, Any]
    runs: dict[Hashable, Run] = field(default_factory=dict)
    label: str = ""

    @property
    def strategy(self) -> str:
        return strategies.strategy(self.config)

    @property
    def size(self) -> int | None:
        return strategies.buffer_size(self.config)

    @property
    def variant(self) -> str:
        """The label without the buffer size."""
        return self.label.replace(f" N={self.size}", "", 1)

    @property
    def unstable(self) -> int:
        return sum(bool(run.summary.get("unstable")) for run in self.runs.values())


class Study:
    """Runs of one command whose numbers may stand side by side."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.command, self.title = runs[0].command, ""
        self.repeats: list[tuple[Run, Run]] = []
        """Runs that are left out, each with the run of the same setting and seeds that counts."""
        settings: dict[str, Setting] = {}
        for run in runs:
            config = _setting_keys(run)
            setting = settings.setdefault(_text(config), Setting(config))
            seeds = (population(run) if self.command == "fit" else (), *map(run.config.get, SEEDS))
            if (twin := setting.runs.get(seeds)) is not None:
                run, twin = sorted([run, twin], key=_detail)[::-1]
                self.repeats.append((twin, run))
            setting.runs[seeds] = run
        self.settings = list(settings.values())
        _label(self.settings)
        self.runs = [run for setting in self.settings for run in setting.runs.values()]

    @cached_property
    def static_of(self) -> dict[Run, Run]:
        """For each run, the static run of its population and model that is most like it."""
        static = [run for run in self.runs if strategies.strategy(run.config) == strategies.STATIC]
        matches = {}
        for run in self.runs:
            alike = [
                s
                for s in static
                if (population(s), _part(s, "model")) == (population(run), _part(run, "model"))
            ]
            ranks = [(len(unlike(run, s)), s.config.get("seed") != run.config.get("seed")) for s in alike]
            if alike:
                matches[run] = alike[ranks.index(min(ranks))]
        return matches

    def rcp(self, run: Run) -> np.ndarray:
        """By window, then pooled. NaN without a static run."""
        static = self.static_of.get(run)
        baseline = np.full(len(run.windows), np.nan) if static is None else static.losses[-1]
        return np.array([rcp(*pair) for pair in zip(run.losses[-1], baseline, strict=True)])

    @cached_property
    def device_fgt(self) -> dict[Run, np.ndarray]:
        return {run: devices.device_fgt(run).fgt.to_numpy(float) for run in self.runs}

    @cached_property
    def measures(self) -> dict[Run, dict[str, float]]:
        """Each run's single numbers."""
        return {run: self._fit(run) if self.command == "fit" else _localize(run) for run in self.runs}

    def _fit(self, run: Run) -> dict[str, float]:
        fgt = fgt_curves(run.losses)[-1]
        return {
            "fgt_pooled": fgt[-1],
            "fgt_mean": Estimate.of(fgt[:-1]).mean,
            "fgt_window_1": fgt[0],
            "final_loss": run.losses[-1, -1],
            "rcp": self.rcp(run)[-1],
            "fgt_worst_tenth": devices.spread(self.device_fgt[run])["worst_tenth"],
            **{
                key: run.number(key)
                for key in ("validation_loss", "stored_examples", "examples_trained", "seconds")
            },
        }

    def values(self, setting: Setting, measure: str) -> dict[Hashable, float]:
        return {seeds: self.measures[run][measure] for seeds, run in setting.runs.items()}

    def mean(self, setting: Setting, measure: str) -> Estimate:
        return Estimate.of(self.values(setting, measure).values())

    def difference(self, first: Setting, second: Setting, measure: str) -> Estimate:
        return paired(self.values(first, measure), self.values(second, measure))

    def ranked(self, measure: str) -> list[Setting]:
        """The continual settings, lowest first. The static run is a yardstick, not a choice."""
        means = seed_adjusted_means([self.values(setting, measure) for setting in self.settings])
        known = [(m, s) for m, s in zip(means, self.settings, strict=True) if math.isfinite(m)]
        return [s for _, s in sorted(known, key=lambda pair: pair[0]) if s.strategy != strategies.STATIC]

    @cached_property
    def baseline(self) -> Setting:
        """What the others are set against: no memory, with the least compute, or else the first setting."""
        plain = [setting for setting in self.settings if setting.strategy == strategies.NO_MEMORY]
        continual = [setting for setting in self.settings if setting.strategy != strategies.STATIC]
        default = (continual or self.settings)[0]
        return min(plain, key=lambda setting: self.mean(setting, "examples_trained").mean, default=default)

    def by_interest(self) -> list[Setting]:
        """The baseline, then the settings by final loss, then the static ones."""
        return list(dict.fromkeys([self.baseline, *self.ranked("final_loss"), *self.settings]))


def make_studies(runs: Sequence[Run]) -> list[Study]:
    """Split `fit` runs by their data. All `localize` runs form one study, of its scenarios."""
    populations: dict[Hashable, list[Run]] = {}
    for run in (run for run in runs if run.command == "fit"):
        populations.setdefault(population(run), []).append(run)
    groups: list[list[Run]] = []
    for members in populations.values():
        if (group := next((group for group in groups if _is_another_draw(members, group)), None)) is None:
            groups.append(group := [])
        group += members
    studies = [Study([run for run in runs if run in group]) for group in groups]
    _title(studies)
    if localize := [run for run in runs if run.command != "fit"]:
        studies.append(Study(localize))
        studies[-1].title = "Central task sequences" if groups else ""
    return studies


def population(run: Run) -> tuple[Any, ...]:
    facts = run.record.get("data") or {}
    return (
        run.record.get("data_fingerprint"),
        facts.get("tokenizer_fingerprint"),
        facts.get("test_fingerprint"),
    )


def unlike(first: Run, second: Run) -> list[str]:
    """The keys, seeds and strategy aside, in which two runs differ."""
    keys = _varying([_setting_keys(first), _setting_keys(second)])
    return [key for key in keys if key not in _NAMED and not key.startswith(("replay.", "regularizer."))]


def _is_another_draw(members: Sequence[Run], group: Sequence[Run]) -> bool:
    """Whether a new population comes from the group's data config and model, under a new `data.seed`."""

    def recipes(runs: Iterable[Run]) -> set[str]:
        return {_text([_part(run, "data"), run.config.get("model.name"), run.losses.shape]) for run in runs}

    seeds = [{run.config.get("data.seed") for run in runs} for runs in (members, group)]
    return bool(recipes(members) & recipes(group)) and not seeds[0] & seeds[1]


def _setting_keys(run: Run) -> dict[str, Any]:
    ignored = _NO_EFFECT
    if run.command == "fit":  # its data is the study's, and watching does not change training
        ignored += ("data.", "attribution.")
    if strategies.strategy(run.config) == strategies.STATIC:
        ignored += ("replay", "regularizer")
    return {
        key: value for key, value in run.config.items() if key not in SEEDS and not key.startswith(ignored)
    }


def _label(settings: Sequence[Setting]) -> None:
    """Name each setting by its strategy, and by the other keys that vary."""
    configs = [setting.config for setting in settings]
    keys = [key for key in _varying(configs, where_set=True) if key not in _NAMED]
    last_parts = [key.rpartition(".")[2] for key in keys]
    names = {
        key: part if last_parts.count(part) == 1 else key for key, part in zip(keys, last_parts, strict=True)
    }
    for setting in settings:
        extras = [f"{names[key]}={setting.config[key]}" for key in keys if key in setting.config]
        setting.label = ", ".join([strategies.label(setting.config), *extras])
    labels = [setting.label for setting in settings]
    for i, setting in enumerate(settings):
        if labels.count(labels[i]) > 1:
            setting.label += f" ({labels[: i + 1].count(labels[i])})"


def _title(studies: Sequence[Study]) -> None:
    """Where there are several studies, say what sets each one's data apart."""
    if len(studies) < 2:
        return
    firsts = [study.runs[0] for study in studies]
    recipes = [{**_part(run, "data"), "model.name": run.config.get("model.name")} for run in firsts]
    keys = _varying(recipes, where_set=True)
    for number, (study, run, recipe) in enumerate(zip(studies, firsts, recipes, strict=True), 1):
        facts = [f"{key}={recipe[key]}" for key in keys if key in recipe]
        if recipes.count(recipe) > 1:
            facts.append(f"fingerprint {str(population(run)[0])[:8]}")
        study.title = f"Data {number}: {', '.join(facts)}"


def _varying(configs: Sequence[Mapping[str, Any]], where_set: bool = False) -> list[str]:
    """The keys whose values differ. With `where_set`, a key's absence is no difference."""
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({_text(c.get(key)) for c in configs if key in c or not where_set}) > 1]


def _part(run: Run, name: str) -> dict[str, Any]:
    return {k: v for k, v in run.config.items() if k.partition(".")[0] == name and k not in SEEDS}


def _detail(run: Run) -> int:
    return run.folder.has_table("attribution") + run.folder.has_table("attribution_devices")


def _localize(run: Run) -> dict[str, float]:
    keys = ("full_change", "true_change", "attributed", "residual", "standard_error", "fgt_mean")
    accuracy = run.table("accuracy", "checkpoint", "task", "accuracy")
    final = accuracy[accuracy.checkpoint == accuracy.checkpoint.max()]
    return {key: run.number(key) for key in keys} | {"final_accuracy": 100 * Estimate.of(final.accuracy).mean}


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)
