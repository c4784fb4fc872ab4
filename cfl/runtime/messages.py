"""Where cfl's log messages go, and the form of their text."""

from __future__ import annotations

import logging
import sys

from cfl.errors import CflError, Interrupted


class _Terminal(logging.Handler):
    """Writes to standard error without breaking a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        label = "warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(label + record.getMessage(), file=sys.stderr)


def show_messages(level: int) -> None:
    """Print cfl's messages from `level` up, unless the program has set up logging itself."""
    logger = logging.getLogger("cfl")
    if not logger.hasHandlers():
        logger.addHandler(_Terminal())
    if any(isinstance(handler, _Terminal) for handler in logger.handlers):
        logger.setLevel(level)


def describe(error: BaseException) -> str:
    """The cause of a failure."""
    return str(error) if isinstance(error, CflError | Interrupted) else f"{type(error).__name__}: {error}"


def printable(text: str) -> str:
    """Device ids come from the user's data, so they may hold a terminal's control codes."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
