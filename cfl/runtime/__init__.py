"""What every layer stands on: ranks, hardware, signals, random keys, files and flat weights."""
