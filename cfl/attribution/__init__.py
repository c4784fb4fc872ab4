"""Splitting a change in loss by parameter, along the path that training took."""
