"""The failures that are reported as one message, without a traceback."""

import reprlib


class UserError(Exception):
    """A mistake in the command, the config or the input. The message says what to do."""


class DivergedError(Exception):
    """Training produced a loss, a gradient or a weight that is not finite."""


class StoppedError(Exception):
    """A signal ended training early, after the run was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def quote(text: str) -> str:
    """The user's text, shortened, with control characters escaped."""
    shorten = reprlib.Repr()
    shorten.maxstring = 120
    return shorten.repr(text)
