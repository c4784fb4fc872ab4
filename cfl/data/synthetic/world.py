"""What is popular in a given week: fashions in wording, seasons, and titles that trend and fade.

Everything here is a function of the world's clock, in weeks since the start of window 1. The stream runs
that clock at `drift` times real speed, so a drift of 0 freezes all of it.
"""

from __future__ import annotations

import math
from typing import Protocol

import numpy as np

from cfl.data.synthetic.grammar import Grammar
from cfl.runtime import rng

YEAR = 365.25 / 7  # in weeks, like every length below
FASHION_PERIOD = (40, 160)
FASHION_SWING = 0.7  # a phrase's log-weight moves this far either way
SEASON_FOCUS = 6.0  # von Mises concentration: half of the peak weight four weeks away
OUT_OF_SEASON = 0.01
RELEASE_GAP = 2  # each kind of title gets one new entry this often
RISE = 1.0
FADE = (2.0, 5.0)  # the time in which a title's weight falls by a factor of e
MEMORY = 40  # after this long a title is never asked for again
CATALOGUE_SIZE = 200
CATALOGUE_SHARE = 0.2  # of requests for a title; the rest go to those that are trending

Weighted = tuple[list[str], np.ndarray]


class SourceFile(Protocol):
    """Fills one slot."""

    def at(self, clock: float) -> Weighted:
        """The phrases and their weights."""


def zipf(count: int) -> np.ndarray:
    """Falling probabilities with a long tail."""
    weights = 1 / np.arange(2, count + 2)
    return weights / weights.sum()


class Fashion:
    """Weights that swing slowly around `base`, each at its own pace."""

    def __init__(self, base: np.ndarray, random: np.random.Generator) -> None:
        self._base = base
        self._phase = random.random(len(base))
        self._period = random.uniform(*FASHION_PERIOD, len(base))

    def at(self, clock: float) -> np.ndarray:
        """The weights."""
        return self._base * np.exp(FASHION_SWING * np.sin(2 * np.pi * (self._phase + clock / self._period)))


class Everyday:
    """A fixed list of phrases, the earlier ones commoner."""

    def __init__(self, phrases: list[str], random: np.random.Generator) -> None:
        self._phrases = phrases
        self._fashion = Fashion(zipf(len(phrases)), random)

    def at(self, clock: float) -> Weighted:
        return self._phrases, self._fashion.at(clock)


class Seasonal:
    """Phrases that peak in the middle of their month, every year."""

    def __init__(self, months: dict[int, list[str]], week_of_year: float) -> None:
        self._phrases = [phrase for phrases in months.values() for phrase in phrases]
        peaks = np.array([(month - 0.5) / 12 for month, phrases in months.items() for _ in phrases])
        self._phase = week_of_year / YEAR - peaks

    def at(self, clock: float) -> Weighted:
        nearness = np.cos(2 * np.pi * (self._phase + clock / YEAR)) - 1
        return self._phrases, OUT_OF_SEASON + np.exp(SEASON_FOCUS * nearness)


class Trending:
    """Invented titles of one kind: a stable back catalogue, and releases that rise quickly and fade."""

    def __init__(self, grammar: Grammar, kind: str, seed: int) -> None:
        self._grammar, self._kind, self._seed = grammar, kind, seed
        self._releases: dict[int, tuple[list[str], float, float]] = {}
        random = rng.generator(seed, "synthetic", "catalogue", kind)
        self._catalogue = [phrase for _ in range(CATALOGUE_SIZE) for phrase in self._invent(random)]
        self._form_weights = zipf(len(grammar.trends[kind]["say"]))

    def _invent(self, random: np.random.Generator) -> list[str]:
        """The ways of asking for one new title. They share its fields, so a song keeps its band."""
        spec = self._grammar.trends[self._kind]
        fields = {
            field: self._grammar.invent(patterns[random.integers(len(patterns))], random)
            for field, patterns in spec.items()
            if field != "say"
        }
        return [form.format(**fields) for form in spec["say"]]

    def _release(self, number: int, clock: float) -> tuple[list[str], float]:
        if number not in self._releases:
            random = rng.generator(self._seed, "synthetic", "release", self._kind, number)
            self._releases[number] = self._invent(random), random.lognormal(0, 1), random.uniform(*FADE)
        forms, appeal, fade = self._releases[number]
        age = clock - number * RELEASE_GAP
        return forms, appeal * -math.expm1(-age / RISE) * math.exp(-age / fade)

    def at(self, clock: float) -> Weighted:
        numbers = range(math.ceil((clock - MEMORY) / RELEASE_GAP), math.ceil(clock / RELEASE_GAP))
        forms, heat = zip(*(self._release(number, clock) for number in numbers), strict=True)
        trending = (1 - CATALOGUE_SHARE) * np.array(heat) / sum(heat)
        titles = np.concatenate([CATALOGUE_SHARE * zipf(CATALOGUE_SIZE), trending])
        phrases = self._catalogue + [phrase for release in forms for phrase in release]
        return phrases, np.outer(titles, self._form_weights).ravel()


class World:
    """The weights of every domain, template and phrase at any time."""

    def __init__(self, grammar: Grammar, seed: int, week_of_year: float) -> None:
        def draw(*name: str | int) -> np.random.Generator:
            return rng.generator(seed, "synthetic", "fashion", *name)

        def source(slot: str) -> SourceFile:
            name = slot[1:-1] if slot.startswith("{") else None
            if name in grammar.trends:
                return Trending(grammar, name, seed)
            if name in grammar.seasons:
                return Seasonal(grammar.seasons[name], week_of_year)
            return Everyday(grammar.choices(slot), draw("slot", slot))

        self.domains = Fashion(grammar.domain_weights, draw("domains"))
        self.templates = [
            Fashion(zipf(len(rows)), draw("templates", domain))
            for domain, rows in enumerate(grammar.domain_templates)
        ]
        self.slots = [source(slot) for slot in grammar.slots]
