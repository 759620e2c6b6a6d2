"""What each worker of the `gpu` benchmark builds."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import jax

from benchmarks import decode, experts
from benchmarks.profile import by_kind, kernel_times
from benchmarks.timing import Case, Timer, peak_bytes
from benchmarks.updates import Update
from benchmarks.workers import Job
from benchmarks.workloads import Options, Workload
from sut.config.files import load_config
from sut.doctor.comparing import examine
from sut.kernels import select_kernels
from sut.tasks import make_task
from sut.training.speed import FLOPS_PER_MAC, peak_flops


def doctor(options: Options, *checks: str) -> Job:
    config = load_config("wmt14-base", [f"model.dtype={options.dtype}", *options.overrides]).model
    findings = examine(config, select_kernels(config.kernels), checks)
    return Job({}, {"findings": {finding.check: finding._asdict() for finding in findings}})


def update(options: Options, preset: str, batch: tuple[int, int], *settings: str) -> Job:
    """Its cases are `none_halted` and, for a model that halts, `half_halted`."""
    timer, trained = Timer(1), Update(preset, batch, options, *settings)

    def case(workload: Workload) -> Case:
        return trained.case(workload)._replace(carries=True)

    workload = trained.workload
    cases = {"none_halted": case(workload)}
    facts: dict[str, Any] = {
        "shape": workload.describe(),
        "peak_memory_mb": peak_bytes(timer.compiled(cases["none_halted"]).program) / 1e6,
    }

    def halt_half() -> None:
        cases["half_halted"] = case(workload.half_halted(case, timer))

    def work(name: str) -> dict[str, float]:
        _, macs, depths = timer.call(cases[name])
        at_the_peak = FLOPS_PER_MAC * float(macs) / peak_flops(jax.devices()[0])
        return {"ms_at_the_peak": 1e3 * at_the_peak, "skipped": workload.steps_skipped(depths)}

    def profile(name: str, folder: Path) -> dict[str, dict[str, float]]:
        program, (state, ids) = timer.compiled(cases[name]).program, cases[name].arguments
        state = jax.block_until_ready(timer.call(cases[name]))[0]
        return by_kind(kernel_times(lambda: program(state, ids), folder))

    actions = {"halt_half": halt_half, "work": work, "profile": profile}
    return Job(actions | {"time": partial(_time, timer, cases)}, facts)  # type: ignore[arg-type]


def pytorch_update(options: Options, preset: str, batch: tuple[int, int]) -> Job:
    import torch

    from benchmarks.torch_transformer import updates

    config = load_config(preset, [f"model.dtype={options.dtype}", *options.overrides])
    run = updates(config, make_task(config).symbols.size, options.batch(batch))

    def seconds(_: str, calls: int) -> float:
        run(1)
        start = time.perf_counter()
        run(calls)
        return (time.perf_counter() - start) / calls

    return Job({"time": seconds}, {"version": str(torch.__version__), "loss": run(1)})


def decoding(options: Options) -> Job:
    timer, full = Timer(1), Workload.of("wmt14-base", decode.BATCH, options)
    half = full.half_halted(decode.case, timer)
    cases = {"none_halted": decode.case(full), "half_halted": decode.case(half)}
    return Job({"time": partial(_time, timer, cases)}, {})


def expert_layer(options: Options, batch: tuple[int, int]) -> Job:
    rows, length = options.batch(batch)
    timer, cases = Timer(1), experts.cases(rows * length, options.dtype)

    def profile(name: str, folder: Path) -> dict[str, dict[str, float]]:
        return by_kind(kernel_times(lambda: timer.call(cases[name]), folder))

    for name in ("floor", "sparse"):
        timer.compiled(cases[name])
    return Job({"time": partial(_time, timer, cases), "profile": profile}, {})


def _time(timer: Timer, cases: dict[str, Case], name: str, calls: int) -> float:
    timer.seconds(cases[name], 1)  # The device has been with other processes since.
    return timer.seconds(cases[name], calls)
