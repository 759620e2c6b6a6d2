"""`halting` for a trained model: what its threshold saves on its own test sets."""

from typing import Any

from benchmarks.timing import Timer
from benchmarks.workloads import Options

FLOPS_PER_MAC = 2


def run(options: Options, timer: Timer) -> dict[str, Any]:
    assert options.run
    raise NotImplementedError
