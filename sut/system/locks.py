"""A lock between processes that no kill leaves held, on any file system."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease

LEASE_SECONDS = 30.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Unless it may `wait`, this raises filelock's `Timeout` while another process has the lock.

    Without `flock`, the holder keeps renewing a lease. Filelock's own fallback would stay held for
    good once its holder had died on another host, as a job on a cluster does.
    """
    lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(blocking=wait)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        lock = SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS)
        lock.acquire(timeout=-1 if wait else 1.5 * LEASE_SECONDS)  # Time to see it lapse.
    try:
        yield
    finally:
        lock.release()
