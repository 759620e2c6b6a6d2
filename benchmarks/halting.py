"""The time that halting saves against the MACs that it saves, with half the token-steps halted."""

from collections.abc import Callable
from typing import Any

from benchmarks import trained
from benchmarks.timing import Case, Timer
from benchmarks.workloads import LOGIC_BATCH, WMT_BATCH, Options, Workload

WHOLE_BATCH = (32, 32)  # Half the batch, to stay within five minutes on a CPU.


def run(options: Options, timer: Timer) -> dict[str, Any]:
    if options.run:
        return trained.run(options, timer)
    wmt = Workload.of("wmt14-base", WMT_BATCH, options)
    fixed = Workload.of("wmt14-base", WMT_BATCH, options, "model.halting=false")
    logic = Workload.of("logic-paper", LOGIC_BATCH, options)
    whole = Workload.of("wmt14-base", WHOLE_BATCH, options)
    halted = wmt.half_halted(Workload.encode, timer)
    savings = {}

    def measure(
        name: str, program: Callable[[Workload], Case], seconds: float, **models: Workload
    ) -> None:
        timer.compare({f"{name}_{kind}": program(w) for kind, w in models.items()}, seconds)
        full, half = models["none_halted"], models["half_halted"]
        depths = timer.call(program(half))[-1]
        all_steps = {n: x * 0 + full.model.config.steps for n, x in depths.items()}
        savings[name] = {
            "steps": half.steps_skipped(depths),
            "macs": 1 - half.macs(depths) / full.macs(all_steps),
            "time": 1 - timer.ratio(f"{name}_half_halted", f"{name}_none_halted"),
        }

    for name, program in (("encode", Workload.encode), ("train", Workload.train_encoder)):
        measure(name, program, 35, none_halted=wmt, half_halted=halted, no_halting=fixed)
    half = logic.half_halted(Workload.encode, timer)
    measure("logic", Workload.encode, 15, none_halted=logic, half_halted=half)
    half = whole._replace(model=halted.model)
    measure("whole_model_train", Workload.train_whole, 20, none_halted=whole, half_halted=half)
    return {
        "ratios": {
            **{f"realised_{name}": x["time"] / x["macs"] for name, x in savings.items()},
            "overhead": timer.ratio("encode_none_halted", "encode_no_halting"),
            "overhead_train": timer.ratio("train_none_halted", "train_no_halting"),
        },
        "saved": savings,
        "shapes": {"wmt": wmt.describe(), "logic": logic.describe(), "whole": whole.describe()},
    }
