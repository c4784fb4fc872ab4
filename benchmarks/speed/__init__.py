"""How fast a round is: `python -m benchmarks.speed --help`. docs/speed.md has the figures."""
