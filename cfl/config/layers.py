"""Config files and flags, each read as one layer of dotted keys.

A scalar stays text until its key's type is known, in a file as in a flag. So a column named `no` or `007`
keeps its name, and `1e-3` is a number.
The stacking is our own because jsonargparse's lets YAML guess those types, and imports every class to show `--help`.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from cfl.errors import CflError, require


def packaged(name: str) -> Path:
    """A folder that ships with cfl: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def find_config(path: str | os.PathLike[str]) -> Path:
    """`path` if it exists, or else the config of that name that ships with cfl."""
    path, shipped = Path(path).expanduser(), packaged("configs")
    inner = Path(*path.parts[1:]) if path.parts[:1] == ("configs",) else path
    for candidate in (path, shipped / inner):
        if candidate.exists() and not candidate.is_dir():
            return candidate
    names = ", ".join(f"configs/{file.name}" for file in sorted(shipped.glob("*.yaml")))
    raise CflError(f"--config {path}: no such file. Check the path, or use one of cfl's own: {names}.")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted keys. `x.class_path` becomes `x`, and `x.init_args.y` becomes `x.y`."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        parts = [
            part for part in f"{prefix}.{name}".split(".") if part not in ("", "init_args", "class_path")
        ]
        key = ".".join(parts)
        if isinstance(value, Mapping) and (value or name == "init_args") and type(value) is dict:
            flat |= flatten(value, key)
        else:
            flat[key] = value
    return flat


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """YAML in which every scalar outside a list, null aside, is still text."""

    def as_text(node: yaml.Node, loader: yaml.SafeLoader) -> Any:
        if isinstance(node, yaml.MappingNode):
            keys = [str(key.value) for key, _ in node.value]
            for key in keys:
                require(keys.count(key) == 1, f"{origin} sets `{key}` twice. Join the two into one.")
            loader.flatten_mapping(node)
            return {str(key.value): as_text(value, loader) for key, value in node.value}
        is_text = isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null")
        return node.value if is_text else loader.construct_object(node, deep=True)

    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        return None if root is None else as_text(root, loader)
    except CflError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise CflError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from error


def read_yaml(path: Path) -> Any:
    try:
        return parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise CflError(f"Cannot read --config {path}: {error.strerror}.") from error


def read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The layer in one YAML file."""
    tree = read_yaml(found := find_config(path))
    require(tree is not None, f"{found} is empty. Put keys in it, such as `seed: 0`, or leave it out.")
    require(isinstance(tree, dict), f"{found} must hold keys and values, such as `seed: 0`.")
    return flatten(tree)


def read_flags(argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The `--config` files in `argv`, and the layer that its other flags make. A bare flag means true."""
    files: list[str] = []
    flags: dict[str, Any] = {}
    words = ["--help" if word == "-h" else word for word in argv]
    while words:
        word = words.pop(0)
        require(
            word.startswith("--"), f"Expected a flag such as --seed, not {word!r}. Quote values with spaces."
        )
        key, equals, value = word[2:].partition("=")
        if not equals and words and not words[0].startswith("--"):
            value = words.pop(0)
        elif not equals:
            require(key != "config", "--config needs the path of a YAML file.")
            flags[key] = True
            continue
        if key == "config":
            files.append(value)
        elif key.endswith("+"):
            flags.setdefault(key, []).append(parse_yaml(value, word))
        elif appended := flags.get(f"{key.partition('.')[0]}+"):  # an argument of the entry just appended
            last = appended[-1] if isinstance(appended[-1], dict) else {"class_path": appended[-1]}
            appended[-1] = last | {key.partition(".")[2]: value}
        else:
            flags |= flatten(
                {key: parse_yaml(value, word) if value.startswith("{") and ":" in value else value}
            )
    return files, flags


def take_flags(flags: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Remove the flags that start with `prefix`, and return them without it."""
    return {key.removeprefix(prefix): flags.pop(key) for key in list(flags) if key.startswith(prefix)}
