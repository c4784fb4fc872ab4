"""Observers of a live run."""
