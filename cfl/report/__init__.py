"""Views of a run folder: the terminal, figures, HTML and W&B."""
