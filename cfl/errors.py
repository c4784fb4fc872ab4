"""The errors that a user can mend. The command line prints them without a traceback."""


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
