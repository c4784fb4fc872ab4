"""Train a cohort and return its weighted delta."""
