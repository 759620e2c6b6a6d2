"""Turning a failure into one message and an exit status. `docs/commands.md` lists the statuses."""

import signal
import sys
from collections.abc import Callable
from typing import NamedTuple

from sut.errors import (
    CheckFailedError,
    DivergedError,
    ResourceError,
    StoppedError,
    UserError,
    first_line,
    is_out_of_memory,
    no_space_reason,
)
from sut.system.printable import printable
from sut.system.streams import guarded_stderr, guarded_stdout

FAILURE, USER_ERROR, NO_RESOURCES = 1, 2, 3
_SIGNALLED = 128  # Shells report a signal as this plus its number.


class ExitStatus(NamedTuple):
    code: int
    message: str


def run_command(program: str, work: Callable[[], None]) -> int:
    """Returns the exit status. Only a fault in the code itself gets a traceback."""
    with guarded_stderr():
        try:
            with guarded_stdout():
                work()
        except BrokenPipeError:  # The reader has gone, as `head` does.
            return FAILURE
        except (Exception, KeyboardInterrupt) as error:
            if not (found := exit_status(error)):
                raise
            print(f"{program}: {printable(found.message)}", file=sys.stderr)
            return found.code
    return 0


def exit_status(error: BaseException) -> ExitStatus | None:
    match error:
        case ResourceError():
            return ExitStatus(NO_RESOURCES, f"error: {error}")
        case UserError():
            return ExitStatus(
                NO_RESOURCES if no_space_reason(error) else USER_ERROR, f"error: {error}"
            )
        case DivergedError() | CheckFailedError():
            return ExitStatus(FAILURE, f"error: {error}")
        case StoppedError():
            return ExitStatus(_SIGNALLED + error.signal, str(error))
        case KeyboardInterrupt():
            return ExitStatus(_SIGNALLED + signal.SIGINT, "interrupted")
        case OverflowError():  # Sizes within their own limits can still have too large a product.
            return ExitStatus(
                USER_ERROR,
                f"error: a size is too large to index ({first_line(error)}). "
                "Lower train.batch_tokens, eval.batch_tokens or the sizes of the model.",
            )
    if is_out_of_memory(error):
        return ExitStatus(
            NO_RESOURCES,
            f"error: out of memory ({first_line(error)}). Lower train.microbatch_tokens or "
            "eval.batch_tokens, set model.remat=true, or choose a smaller model. "
            "`sut info` estimates what a config needs.",
        )
    if isinstance(error, OSError) and (cause := no_space_reason(error)):
        place = error.filename or "a file"
        return ExitStatus(
            NO_RESOURCES, f"error: cannot write {place}: {cause}. Make room, and try again."
        )
    if isinstance(error, OSError) and error.filename:
        return ExitStatus(
            USER_ERROR, f"error: cannot use {error.filename}: {error.strerror}. Check it."
        )
    return None
