"""The failures that are reported as one message, without a traceback."""

import errno
import os
import reprlib
from collections.abc import Iterator

_NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


class UserError(Exception):
    """A mistake in the command, the config or the input. The message says what to do."""


class LineError(UserError):
    """A mistake in one line of input."""

    def __init__(self, origin: str, line: int, fault: object) -> None:
        super().__init__(f"{origin}, line {line}: {fault}".removeprefix(", "))
        self.origin, self.line, self.fault = origin, line, str(fault)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.origin, self.line, self.fault)  # To leave a worker's process.


class ResourceError(Exception):
    """The machine has too little memory, or its disk would not take a checkpoint or a result."""


class DivergedError(Exception):
    """A loss, a gradient, a weight or an answer's probability is not finite."""


class CheckFailedError(Exception):
    """A back end does not give the reference's results on this device."""


class StoppedError(Exception):
    """A signal ended training early, after the run was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (str(self), self.signal)


def quote(text: str) -> str:
    """The user's text, shortened, with control characters escaped."""
    shorten = reprlib.Repr()
    shorten.maxstring = 120
    return shorten.repr(text)


def first_line(error: BaseException) -> str:
    """Of a library's message, which may run to pages."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def no_space_reason(error: BaseException) -> str | None:
    """The system's words for it, if a full disk, a quota or a limit on size caused `error`."""
    for cause in _causes(error):
        for number in _NO_ROOM:
            # TensorStore and XLA give only text. Ours quotes the user's, and proves nothing.
            quoted = not isinstance(cause, UserError) and os.strerror(number) in str(cause)
            if quoted or getattr(cause, "errno", None) == number:
                return os.strerror(number)
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """XLA has no class for it. TensorStore calls a full disk RESOURCE_EXHAUSTED too."""
    signs = ("resource_exhausted", "out of memory", "bad_alloc", "cannot allocate memory")
    return not no_space_reason(error) and any(
        isinstance(cause, MemoryError) or any(sign in str(cause).lower() for sign in signs)
        for cause in _causes(error)
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
