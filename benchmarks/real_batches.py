"""`sut train logic-quick` itself: on all cores, on one, and as another checkout has it.

Each run is a process of its own. They take turns, from one line of the log to the next.
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.timing import Timer
from benchmarks.workloads import Options
from sut.errors import UserError

PRESET, UPDATES_PER_TURN = "logic-quick", 50
# It uses only the public API, so that any release can run it.
_TRAINING = """
import os, sys
cores, out, preset, *overrides = sys.argv[1:]
os.sched_setaffinity(0, map(int, cores.split(",")))
import sut, sut.allocator
sut.allocator.keep_freed_memory()

def take_turn(event):
    print(event.record["seconds_per_update"], flush=True)
    if not sys.stdin.readline():
        os._exit(0)

sut.train(preset, overrides, out=out, callbacks=[take_turn])
"""


def run(options: Options, timer: Timer) -> dict[str, Any]:
    own, cores = Path(__file__).parents[1], sorted(os.sched_getaffinity(0))
    cases = {"all_cores": (own, cores), "one_core": (own, cores[:1])}
    cases |= {"other_checkout": (Path(options.run), cores)} if options.run else {}
    settings = [f"train.log_every={UPDATES_PER_TURN}", f"model.dtype={options.dtype}"]
    settings += options.overrides
    with ExitStack() as stack:
        runs = {name: _start(*case, settings, stack) for name, case in cases.items()}
        for process in runs.values():  # The first turn compiles, and is not counted.
            _seconds_per_update(process)
        timer.record(lambda: {name: _turn(process) for name, process in runs.items()}, 120)
    ratios = {"gain_from_cores": timer.ratio("one_core", "all_cores")}
    if options.run:
        ratios["speedup_over_other_checkout"] = timer.ratio("other_checkout", "all_cores")
    return {"ratios": ratios, "shapes": {"preset": PRESET, "updates_per_turn": UPDATES_PER_TURN}}


def _start(
    checkout: Path, cores: list[int], settings: list[str], stack: ExitStack
) -> subprocess.Popen[str]:
    out = stack.enter_context(TemporaryDirectory())
    command = [sys.executable, "-c", _TRAINING, ",".join(map(str, cores)), out, PRESET, *settings]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return stack.enter_context(subprocess.Popen(command, cwd=checkout, **pipes))


def _turn(process: subprocess.Popen[str]) -> float:
    print(file=process.stdin, flush=True)
    return _seconds_per_update(process)


def _seconds_per_update(process: subprocess.Popen[str]) -> float:
    assert process.stdout
    if not (line := process.stdout.readline()):
        raise UserError("a run ended early. Lower --repeats, or raise train.updates.")
    return float(line)
