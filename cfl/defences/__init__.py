"""What stops forgetting, one paper a file."""
