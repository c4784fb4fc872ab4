"""The errors that a user can mend. The command line prints them without a traceback."""

import math


class CflError(ValueError):
    """Bad input. The message names the file, row or flag, and the remedy."""


class Interrupted(Exception):
    """A signal stopped the run. The same command continues it."""

    def __init__(self, signal_number: int, message: str, agreed: bool = True) -> None:
        super().__init__(message)
        self.signal_number = signal_number
        self.agreed = agreed
        """Whether every rank is stopping at this same point."""


def require(condition: object, message: str) -> None:
    """Raise `CflError` with `message` unless `condition` holds."""
    if not condition:
        raise CflError(message)


def at_least(minimum: float, group: str, config: object, *names: str) -> None:
    """Refuse values that are below `minimum` or not finite. None passes."""
    for name in names:
        value = getattr(config, name)
        require(
            value is None or minimum <= value < math.inf,
            f"--{group}.{name} must be {minimum} or more, not {value}.",
        )
