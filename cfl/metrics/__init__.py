"""The loss matrix, and the measures and statistics that follow from held-out losses."""
