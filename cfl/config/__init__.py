"""Typed configs, built from stacked YAML files and flags."""
