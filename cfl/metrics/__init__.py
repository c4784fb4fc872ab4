"""The loss matrix, FgT and perplexity."""
