"""Patterns of parameter and layer names, as `model.freeze` and `model.lora_targets` take them."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from cfl.data.notes import listed
from cfl.errors import require


def matching(patterns: Sequence[str] | str, names: Collection[str], flag: str, noun: str) -> set[str]:
    """The names in which a pattern matches a run of whole dotted parts. Each pattern must match some."""
    found: set[str] = set()
    for pattern in patterns.split(",") if isinstance(patterns, str) else patterns:
        matched = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern.strip(' .')}.*")}
        shapes = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name).removeprefix("net.") for name in names)
        require(
            matched,
            f"{flag} {pattern} matches no {noun}. Give whole parts of a name, between its dots, with * for "
            f"anything. The model has: {listed(list(shapes), 40)}.",
        )
        found |= matched
    return found
