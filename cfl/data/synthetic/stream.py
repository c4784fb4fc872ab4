"""Turns the population and the world into rows of text, a week at a time, with no loop over rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfl.data.synthetic import SyntheticOptions
from cfl.data.synthetic.grammar import Grammar, load_grammar
from cfl.data.synthetic.population import Population
from cfl.data.synthetic.world import World
from cfl.errors import require
from cfl.runtime import rng

WEEK = timedelta(weeks=1)
HABIT_SHARE = 0.5  # of a device's choices that repeat one of its favourites
FAVOURITES = 2  # for each slot and domain
MAX_ROWS = 50_000_000
MAX_WEEKS = 5_300


def stream(options: SyntheticOptions, seed: int, start: datetime, end: datetime, labelled: bool) -> pa.Table:
    """See `cfl.data.synthetic.generate`."""
    require(end > start, f"The synthetic stream must end after it starts, not run from {start} to {end}.")
    weeks = range(-options.warmup_weeks, math.ceil((end - start) / WEEK))
    rows = options.devices * options.rate * len(weeks)
    require(
        rows <= MAX_ROWS and len(weeks) <= MAX_WEEKS,
        f"The synthetic stream would have up to {rows:,.0f} rows over {len(weeks):,} weeks; the limits are "
        f"{MAX_ROWS:,} and {MAX_WEEKS:,}. Lower --data.synthetic.devices, --data.synthetic.rate "
        "or --data.window_length.",
    )
    grammar = load_grammar()
    world = World(grammar, seed, week_of_year=(start.timetuple().tm_yday - 1) / 7)
    population = Population(options.devices, options.rate, options.drift, len(grammar.domain_weights), seed)
    names = pa.array([f"device-{number:06d}" for number in range(options.devices)])
    tables = []
    for week in weeks:
        random = rng.generator(seed, "synthetic", "week", week)
        speakers = random.permutation(population.speakers(week, random))
        seconds = np.sort(random.integers(int(WEEK.total_seconds()), size=len(speakers)))
        microseconds = round((start + week * WEEK).timestamp() * 1e6) + seconds * 1_000_000
        texts, templates = speak(grammar, world, population, speakers, week * options.drift, random)
        columns = {
            "device_id": names.take(speakers),
            "timestamp": pa.array(microseconds, pa.timestamp("us", tz="UTC")),
            "text": texts,
        }
        if labelled:
            columns |= {name: pa.array(labels).take(templates) for name, labels in grammar.labels.items()}
        tables.append(pa.table(columns).slice(0, np.searchsorted(microseconds, round(end.timestamp() * 1e6))))
    return pa.concat_tables(tables)


def speak(
    grammar: Grammar,
    world: World,
    population: Population,
    speakers: np.ndarray,
    clock: float,
    random: np.random.Generator,
) -> tuple[pa.Array, np.ndarray]:
    """A request from each of `speakers`, and its template: choose a domain, a template, then the phrases."""
    habit_keys = population.habit_keys[speakers]
    domains = population.domains(speakers, world.domains.at(clock), random)
    template_weights = [fashion.at(clock) for fashion in world.templates]
    templates = choose(template_weights, domains, points(rng.mix(habit_keys, 0), domains, random))

    rows, positions = np.nonzero(grammar.templates[templates])
    slots = grammar.templates[templates[rows], positions]
    phrase_lists, weights = zip(*(source.at(clock) for source in world.slots), strict=True)
    phrases = pa.array([phrase for phrases in phrase_lists for phrase in phrases])
    chosen = choose(weights, slots, points(rng.mix(habit_keys, 1)[rows], slots, random))

    spoken = pc.binary_length(phrases).to_numpy()[chosen] > 0
    offsets = np.searchsorted(rows[spoken], np.arange(len(speakers) + 1)).astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, phrases.take(chosen[spoken])), " "), templates


def points(habit_keys: np.ndarray, groups: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A point in [0, 1) for each choice: a fresh one, or one of the device's favourites in that group.

    A favourite is itself uniform, so habits make devices differ and leave the population's mix as it is.
    """
    favourite = rng.uniform(habit_keys, groups * FAVOURITES + random.integers(FAVOURITES, size=len(groups)))
    return np.where(random.random(len(groups)) < HABIT_SHARE, favourite, random.random(len(groups)))


def choose(weights: Sequence[np.ndarray], groups: np.ndarray, at: np.ndarray) -> np.ndarray:
    """For each of `groups`, the item at quantile `at` of its weights, as an index into all groups' items."""
    edges = np.concatenate([group + np.cumsum(w) / w.sum() for group, w in enumerate(weights)])
    sizes = np.array([len(w) for w in weights])
    ends = np.cumsum(sizes)
    found = np.searchsorted(edges, groups + at, side="right")
    return np.clip(found, (ends - sizes)[groups], ends[groups] - 1)  # rounding must not leave the group
