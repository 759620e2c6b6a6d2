"""Real updates on a CPU: tokens a second, the share of peak, and the gain from more cores."""

import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from benchmarks.timing import Case, Timer
from benchmarks.updates import Update
from benchmarks.workloads import LOGIC_BATCH, WMT_BATCH, Options, Workload
from sut.allocator import keep_freed_memory
from sut.kernels import select_kernels

FLOPS_PER_MAC = 6  # A multiplication and an addition, once forward and twice backward.
PEAK_SIDE = 2048


class Job(NamedTuple):
    preset: str
    batch: tuple[int, int]
    encoder_only: bool = False  # With its backward pass, but no optimiser and no dropout.


# A preset's batch has its `train.batch_tokens`, in rows of a length that its data often has.
JOBS = {
    "logic_quick": Job("logic-quick", (48, 16)),
    "logic": Job("logic-paper", (32, 32)),
    "translate_small": Job("translate-small", (128, 16)),
    "logic_shape": Job("logic-paper", LOGIC_BATCH),
    "wmt_shape": Job("wmt14-base", WMT_BATCH),
    "logic_encoder": Job("logic-paper", LOGIC_BATCH, encoder_only=True),
    "wmt_encoder": Job("wmt14-base", WMT_BATCH, encoder_only=True),
}


class _Prepared(NamedTuple):
    timer: Timer
    case: Case
    tokens: int
    macs: float


def run(options: Options, timer: Timer) -> dict[str, Any]:
    options = options._replace(overrides=tuple(options.overrides))
    speeds: dict[str, dict[str, float]] = {}
    ratios = {}
    with _on_one_core() as lone:
        for name, job in JOBS.items():
            print(f"timing {name}", file=sys.stderr)
            speeds[name] = _measure(name, job, options, timer, lone)
            ratios[f"{name}_share_of_peak"] = speeds[name]["gflops"] / speeds[name]["peak_gflops"]
            if lone:
                ratios[f"{name}_gain_from_cores"] = timer.ratio(f"{name}_on_one_core", name)
    return {"ratios": ratios, "speeds": speeds, "shapes": {n: j._asdict() for n, j in JOBS.items()}}


def _measure(
    name: str, job: Job, options: Options, timer: Timer, lone: ProcessPoolExecutor | None
) -> dict[str, float]:
    """The peak is taken in the same rounds, since a shared machine's speed drifts."""
    ready = lone and lone.submit(_seconds, job, options)
    prepared, peaks = _prepare(job, options), _peak_cases(options.dtype)
    peak = min(peaks, key=timer.trial)
    if ready:
        ready.result()

    def one_round() -> dict[str, float]:
        found = {name: _seconds(job, options), f"{name}_peak": timer.trial(peak)}
        if lone:
            found[f"{name}_on_one_core"] = lone.submit(_seconds, job, options).result()
        return found

    timer.record(one_round, seconds=10)
    seconds, peak_seconds = (timer.times[n]["median_ms"] / 1e3 for n in (name, f"{name}_peak"))
    return {
        "tokens_per_second": prepared.tokens / seconds,
        "gflops": FLOPS_PER_MAC * prepared.macs / seconds / 1e9,
        "peak_gflops": 2 * PEAK_SIDE**3 / peak_seconds / 1e9,
    }


@lru_cache(maxsize=1)
def _prepare(job: Job, options: Options) -> _Prepared:
    timer = Timer(1)
    if job.encoder_only:
        workload = Workload.of(job.preset, job.batch, options)
        case = workload.train_encoder()
        return _Prepared(timer, case, workload.ids.size, workload.macs(timer.call(case)[-1]))
    update = Update(job.preset, job.batch, options)
    (model, ids), case = update.workload, update.case()
    targets = len(ids) * model.target_length(ids.shape[1]) * ("decoder" in model.config.stacks)
    return _Prepared(timer, case, ids.size + targets, float(timer.call(case)[1]))


def _seconds(job: Job, options: Options) -> float:
    timer, case, *_ = _prepare(job, options)
    return timer.trial(case)


@cache
def _peak_cases(dtype: str) -> list[Case]:
    """One large product, by XLA and by the back end."""

    def ours(x: Float[Array, "rows rows"]) -> Float[Array, "1 rows rows"]:
        return select_kernels()(jnp.ones((1, len(x)), bool)).linear(x[None], x)

    x = jax.random.normal(jax.random.key(0), (PEAK_SIDE, PEAK_SIDE), dtype)
    return [Case(jnp.matmul, (x, x)), Case(ours, (x,))]


@contextmanager
def _on_one_core() -> Iterator[ProcessPoolExecutor | None]:
    """A process of its own, since XLA counts its cores once. Only Linux can confine it."""
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) == 1:
        yield None
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _confine) as pool:
        yield pool


def _confine() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    keep_freed_memory()
