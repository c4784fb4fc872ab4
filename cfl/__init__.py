"""Continual federated learning: how much a model forgot, where, and what stops it."""

__version__ = "0.1.0"
