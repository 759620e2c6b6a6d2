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
    lack_of_room,
)
from sut.system.printable import printable
from sut.system.streams import guarded_stderr, guarded_stdout

FAILED, MISTAKE, EXHAUSTED = 1, 2, 3
_SIGNALLED = 128  # Shells report a signal as this plus its number.


class Ending(NamedTuple):
    status: int
    message: str


def run_command(program: str, work: Callable[[], None]) -> int:
    """Returns the exit status. Only a fault in the code itself gets a traceback."""
    with guarded_stderr():
        try:
            with guarded_stdout():
                work()
        except BrokenPipeError:  # The reader has gone, as `head` does.
            return FAILED
        except (Exception, KeyboardInterrupt) as error:
            if not (found := ending(error)):
                raise
            print(f"{program}: {printable(found.message)}", file=sys.stderr)
            return found.status
    return 0


def ending(error: BaseException) -> Ending | None:
    match error:
        case ResourceError():
            return Ending(EXHAUSTED, f"error: {error}")
        case UserError():
            return Ending(EXHAUSTED if lack_of_room(error) else MISTAKE, f"error: {error}")
        case DivergedError() | CheckFailedError():
            return Ending(FAILED, f"error: {error}")
        case StoppedError():
            return Ending(_SIGNALLED + error.signal, str(error))
        case KeyboardInterrupt():
            return Ending(_SIGNALLED + signal.SIGINT, "interrupted")
        case OverflowError():  # Sizes within their own limits can still have too large a product.
            return Ending(
                MISTAKE,
                f"error: a size is too large to index ({first_line(error)}). "
                "Lower train.batch_tokens, eval.batch_tokens or the sizes of the model.",
            )
    if is_out_of_memory(error):
        return Ending(
            EXHAUSTED,
            f"error: out of memory ({first_line(error)}). Lower train.microbatch_tokens or "
            "eval.batch_tokens, set model.remat=true, or choose a smaller model. "
            "`sut info` estimates what a config needs.",
        )
    if isinstance(error, OSError) and (cause := lack_of_room(error)):
        place = error.filename or "a file"
        return Ending(EXHAUSTED, f"error: cannot write {place}: {cause}. Make room, and try again.")
    if isinstance(error, OSError) and error.filename:
        return Ending(MISTAKE, f"error: cannot use {error.filename}: {error.strerror}. Check it.")
    return None
