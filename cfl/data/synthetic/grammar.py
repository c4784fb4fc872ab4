"""Reads `grammar.yaml`, whose opening comment explains the notation."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from importlib import resources

import numpy as np
import yaml

PART = re.compile(r"\{\w+\}|\([^()]*\)|[^{(]+")


@dataclass(frozen=True)
class Grammar:
    """Templates as rows of slots, and what can fill each slot.

    A slot is named by its text in a template: `{room}`, `(play|put on)` or plain words.
    """

    domain_weights: np.ndarray
    domain_templates: list[list[int]]  # the rows of `templates` in each domain
    templates: np.ndarray  # (template, position) -> index into `slots`; padded with the empty slot, 0
    labels: dict[str, list[str]]  # the intent and the domain of each template
    slots: list[str]
    words: dict[str, list[str]]
    seasons: dict[str, dict[int, list[str]]]
    trends: dict[str, dict[str, list[str]]]

    def choices(self, part: str) -> list[str]:
        """The phrases of a slot that is neither seasonal nor trending."""
        return self.words[part[1:-1]] if part.startswith("{") else split(part.strip("()"))

    def invent(self, template: str, random: np.random.Generator) -> str:
        """`template` with every slot filled uniformly at random."""
        options = map(self.choices, parts(template))
        return " ".join(" ".join(phrases[random.integers(len(phrases))] for phrases in options).split())


def split(text: str) -> list[str]:
    """The alternatives in `a | b | c`."""
    return [phrase.strip() for phrase in text.split("|")]


def parts(template: str) -> list[str]:
    """The slots of a template, in order."""
    return [part.strip() for part in PART.findall(template) if part.strip()]


@functools.cache
def load_grammar() -> Grammar:
    """The packaged grammar."""
    source = yaml.safe_load(resources.files(__package__).joinpath("grammar.yaml").read_text("utf-8"))
    slots, rows, domain_templates = {"": 0}, list[list[int]](), []
    for domain in source["domains"].values():
        domain_templates.append(list(range(len(rows), len(rows) + len(domain["say"]))))
        for template in domain["say"].values():
            named = parts(f"{{opener}} {template} {{closer}}")
            rows.append([slots.setdefault(part, len(slots)) for part in named])
    width = max(map(len, rows))
    intents = [(name, action) for name, domain in source["domains"].items() for action in domain["say"]]
    return Grammar(
        domain_weights=np.array([domain["weight"] for domain in source["domains"].values()], dtype=float),
        domain_templates=domain_templates,
        templates=np.array([row + [0] * (width - len(row)) for row in rows]),
        labels={"intent": ["_".join(pair) for pair in intents], "domain": [name for name, _ in intents]},
        slots=list(slots),
        words={name: split(text) for name, text in source["words"].items()},
        seasons={
            name: {month: split(text) for month, text in months.items()}
            for name, months in source["seasons"].items()
        },
        trends=source["trends"],
    )
