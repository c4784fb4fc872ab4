"""One module or package for each command: the only code that sees a whole config."""
