"""Check values against a jsonargparse parser, with errors that name the flag and the remedy."""

from __future__ import annotations

import datetime
import difflib
import enum
import json
import os
import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace

from cfl.errors import CflError, require


def check(parser: ArgumentParser, values: Mapping[str, Any]) -> tuple[Namespace, dict[str, Any]]:
    """The checked values: as objects, and as YAML can hold them."""
    hints = {a.dest: getattr(a, "_typehint", Any) for a in parser._actions if a.dest != "help"}
    keys, given = list(hints), Namespace()
    for key, value in values.items():
        value = plain(value)
        require(
            value is not None or _takes_null(hints.get(key, Any)),
            f"--{key} cannot be null or blank. Give it a value, or leave it out.",
        )
        owner = next((known for known in keys if key.startswith(f"{known}.")), None)
        is_group = owner is not None and any(known.startswith(f"{owner}.") for known in keys)
        if key not in keys and (owner is None or is_group):
            if value in ({}, None) and any(known.startswith(f"{key}.") for known in keys):
                continue
            raise CflError(_unknown_key(key, keys))
        given[key] = value if key in keys else _typed(value)
    try:
        parsed = parser.parse_object(given.as_dict())
        recorded = yaml.safe_load(parser.dump(parsed, skip_unset=False))
        return parser.instantiate(parsed), recorded
    except (ArgumentError, TypeError) as error:
        raise CflError(_bad_value(str(error), parser, values)) from error


def _takes_null(hint: Any) -> bool:
    return hint is Any or any(part in (Any, type(None)) for part in typing.get_args(hint))


def plain(value: Any) -> Any:
    """NumPy's values as Python's, and a path or a date as text."""
    if isinstance(value, os.PathLike | datetime.date):
        return str(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if type(value).__module__ == "numpy" else value


def recordable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that a config file can hold, as it would hold them."""
    recorded = {}
    for name, value in values.items():
        with suppress(TypeError, ValueError):
            recorded[name] = json.loads(
                json.dumps(value.name if isinstance(value, enum.Enum) else plain(value))
            )
    return recorded


def _typed(value: Any) -> Any:
    """An entry of a mapping has no declared type, so text that spells a number or a truth value is one."""
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value


def _unknown_key(key: str, keys: Sequence[str]) -> str:
    group = key.rpartition(".")[0]
    if inside := [known for known in keys if known.startswith(f"{key}.")]:
        return f"--{key} is a group of keys. Set one of them, such as --{inside[0]}."
    if close := difflib.get_close_matches(key, keys, 1, 0.8):
        return f"--{key} is not a known key. Did you mean --{close[0]}?"
    siblings = [known.rpartition(".")[2] for known in keys if known.rpartition(".")[0] == group]
    listing = f"Here {group} has: {', '.join(siblings)}." if group and siblings else "--help lists them all."
    return f"--{key} is not a known key. {listing}"


def _bad_value(message: str, parser: ArgumentParser, values: Mapping[str, Any]) -> str:
    for action in parser._actions:
        if action.dest in values and f'key "{action.dest}"' in message:
            hint = getattr(action, "_typehint", None)
            kind = hint.__name__ if type(hint) is type else str(hint).replace("typing.", "")
            return f"--{action.dest} cannot be {values[action.dest]!r}. Its type is {kind}."
    return message
