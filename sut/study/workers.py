"""Running jobs side by side, each process with its own share of the cores and the GPUs."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from sut.allocator import keep_freed_memory
from sut.config.plugins import load_plugin
from sut.errors import ResourceError, StoppedError
from sut.system.platforms import ignore_idle_gpu_plugin
from sut.training.interrupts import Interrupts

_POLL_SECONDS = 0.2


class Workers(NamedTuple):
    processes: int = 1
    plugins: Sequence[str] = ()

    def run(self, function: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
        """Each result as it comes. After a failure, no job starts, but those under way finish.

        After SIGTERM or Ctrl-C, each worker saves its run, and all have ended when this raises.
        """
        if (count := min(self.processes, len(jobs))) <= 1:
            yield from (function(*job) for job in jobs)
            return
        context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
        places = context.SimpleQueue()
        for place in range(count):
            places.put(place)
        # Closing our end stops the workers, and the system closes it if this process is killed.
        theirs, ours = context.Pipe(duplex=False)
        work, waiting, failure = partial(_work, function), iter(jobs), None
        pool = ProcessPoolExecutor(count, context, _settle, (places, count, self.plugins, theirs))
        with theirs, ours, Interrupts(owns_process=True) as interrupts, pool:
            running: set[Future[Any]] = {pool.submit(work, x) for x in islice(waiting, count)}
            while running:
                done, running = wait(running, _POLL_SECONDS, FIRST_COMPLETED)
                if interrupts.received:
                    ours.close()
                for job in done:
                    failure = failure or job.exception()
                    if not job.exception():
                        yield job.result()
                    if not (failure or interrupts.received):
                        running |= {pool.submit(work, x) for x in islice(waiting, 1)}
        if interrupts.received:
            raise StoppedError("stopped. The same command resumes.", interrupts.received)
        if isinstance(failure, BrokenProcessPool):
            raise ResourceError("a worker was killed, perhaps for its memory. Lower --jobs.")
        if failure:
            raise failure


def share(items: Sequence[Any], place: int, count: int) -> Sequence[Any]:
    """Neighbours stay together. With too few to go round, some are shared."""
    start = place * len(items) // count
    return items[start : max((place + 1) * len(items) // count, start + 1)]


def _work(function: Callable[..., Any], job: tuple[Any, ...]) -> Any:
    try:
        return function(*job)
    except StoppedError as error:  # The run is saved. Back in the pool, it could wait for good.
        os._exit(128 + error.signal)


def _stop_with(parent: Connection) -> None:
    parent.poll(None)
    while True:  # A trainer puts the signal off, and may end its last update without heeding it.
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_POLL_SECONDS)


def _settle(places: Any, count: int, plugins: Sequence[str], parent: Connection) -> None:
    """Before JAX looks for devices."""
    threading.Thread(target=_stop_with, args=(parent,), daemon=True).start()
    place = places.get()
    if sys.platform == "linux":
        os.sched_setaffinity(0, share(sorted(os.sched_getaffinity(0)), place, count))
    if gpus := _gpus():
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(share(gpus, place, count))
        if count > len(gpus):
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    ignore_idle_gpu_plugin()
    keep_freed_memory()
    for name in plugins:
        load_plugin(name)


def _gpus() -> list[str]:
    every = ",".join(str(n) for n, _ in enumerate(Path("/dev").glob("nvidia[0-9]*")))
    return [x for x in os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",") if x]
