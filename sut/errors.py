"""The failures that are reported as one message, without a traceback."""

import reprlib


class UserError(Exception):
    """A mistake in the command, the config or the input. The message says what to do."""


class LineError(UserError):
    """A mistake in one line of input."""

    def __init__(self, origin: str, line: int, fault: object) -> None:
        super().__init__(f"{origin}, line {line}: {fault}".removeprefix(", "))
        self.line = line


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
