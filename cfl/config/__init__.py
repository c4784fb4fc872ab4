"""Typed configs, built from stacked YAML files and flags."""

from cfl.config.layers import find_config, flatten, packaged
from cfl.config.resolve import load, to_dict, to_yaml

__all__ = ["find_config", "flatten", "load", "packaged", "to_dict", "to_yaml"]
