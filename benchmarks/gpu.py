"""Everything worth knowing of one accelerator: the doctor, whole updates, halting and decoding."""

import json
import os
import sys
from contextlib import ExitStack, closing
from importlib.util import find_spec
from typing import Any

from benchmarks import gpu_jobs as jobs
from benchmarks.timing import Timer
from benchmarks.workers import Worker
from benchmarks.workloads import LOGIC_BATCH, Options
from sut.doctor.checks import CHECKS
from sut.system.environment import environment
from sut.system.files import write_output

WMT_BATCH = (256, 32)  # What the paper gives each GPU.
LANGUAGE_BATCH = (16, 2048)
PLAIN_XLA = "model.kernels=reference"
UPDATES: dict[str, tuple[Any, ...]] = {
    "sut": ("wmt14-base", WMT_BATCH),
    "ut": ("wmt14-ut-base", WMT_BATCH),
    "ut_plain": ("wmt14-ut-base", WMT_BATCH, PLAIN_XLA),
    "transformer": ("wmt14-transformer-base", WMT_BATCH),
    "transformer_plain": ("wmt14-transformer-base", WMT_BATCH, PLAIN_XLA),
    "logic": ("logic-paper", LOGIC_BATCH),
    "logic_plain": ("logic-paper", LOGIC_BATCH, PLAIN_XLA),
    "language": ("language-base", LANGUAGE_BATCH, "model.halting=false"),
    "language_halting": ("language-base", LANGUAGE_BATCH),
}
SECONDS, SAMPLE_SECONDS = 10, 0.1  # For the rounds of a comparison, and for one case in a round.


def run(options: Options, timer: Timer) -> dict[str, Any]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share the device.
    builds: dict[str, tuple[Any, ...]] = {
        **{name: (jobs.update, options, *settings) for name, settings in UPDATES.items()},
        **{f"doctor_{check}": (jobs.doctor, options, check) for check in CHECKS},
        "decode": (jobs.decoding, options),
        "experts": (jobs.expert_layer, options, WMT_BATCH),
    }
    if find_spec("torch"):
        builds["pytorch"] = (jobs.pytorch_update, options, *UPDATES["transformer"])
    print(f"compiling in {len(builds)} processes; results go to {options.out}", file=sys.stderr)
    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(Worker(*x))) for name, x in builds.items()}
        stages = Stages(workers, options, timer)
        for stage in (stages.doctor, stages.layers, stages.logic, stages.wmt, stages.language):
            stage()
            so_far = stages.result | {"times": timer.times} | environment()
            write_output(options.out / "results.json", json.dumps(so_far, indent=2).encode())
    return stages.result


class Stages:
    """Each closes its workers, so that the next has the device's memory."""

    def __init__(self, workers: dict[str, Worker], options: Options, timer: Timer) -> None:
        self.workers, self.out, self.timer = workers, options.out, timer
        self.facts = {name: worker.facts for name, worker in workers.items()}
        self.ratios: dict[str, float] = {}
        self.result: dict[str, Any] = {"ratios": self.ratios, "saved": {}, "profiles": {}}
        self.result["jobs"] = self.facts

    def doctor(self) -> None:
        names = {check: f"doctor_{check}" for check in CHECKS}
        self.result["doctor"] = {c: self.facts.pop(n)["findings"][c] for c, n in names.items()}
        self._close(*names.values())

    def layers(self) -> None:
        self._compare("experts/floor", "experts/sparse")
        self.ratios["experts_time_over_floor"] = self.timer.ratio("experts/sparse", "experts/floor")
        self._profile("experts/sparse")
        decoding = ("decode/none_halted", "decode/half_halted")
        self._compare(*decoding)
        self.ratios["decode_speedup_from_halting"] = self.timer.ratio(*decoding)
        self._close("experts", "decode")

    def logic(self) -> None:
        cases = ("logic_plain/none_halted", "logic/none_halted")
        self._compare(*cases)
        self.ratios["logic_speedup_over_plain"] = self.timer.ratio(*cases)
        self._close("logic", "logic_plain")

    def wmt(self) -> None:
        """A baseline counts on our kernels or as plain XLA, whichever is faster."""
        names = ["sut", "ut", "ut_plain", "transformer", "transformer_plain"]
        names += ["pytorch"] * ("pytorch" in self.workers)
        self.workers["sut"].do("halt_half")
        self._compare("sut/half_halted", *(f"{name}/none_halted" for name in names))
        self.ratios["sut_flop_utilisation"] = self._utilisation("sut/none_halted")
        for name in ("ut", "transformer"):
            fastest = min((f"{name}/none_halted", f"{name}_plain/none_halted"), key=self._ms)
            self.ratios[f"{name}_flop_utilisation"] = self._utilisation(fastest)
            self.ratios[f"speedup_over_{name}"] = self.timer.ratio(fastest, "sut/none_halted")
        if "pytorch" in names:
            speedup = self.timer.ratio("pytorch/none_halted", "transformer/none_halted")
            self.ratios["transformer_speedup_over_pytorch"] = speedup
        self.ratios["realised"] = self._realised("sut")
        self._profile("sut/none_halted", "sut/half_halted", "transformer/none_halted")
        self._close(*names)

    def language(self) -> None:
        self._compare("language/none_halted")
        self.ratios["language_flop_utilisation"] = self._utilisation("language/none_halted")
        self._profile("language/none_halted")
        self._close("language")
        full, half = "language_halting/none_halted", "language_halting/half_halted"
        self.workers["language_halting"].do("halt_half")
        self._compare(full, half)
        self.ratios["language_halting_flop_utilisation"] = self._utilisation(full)
        self.ratios["language_realised"] = self._realised("language_halting")
        self._profile(full)

    def _do(self, action: str, case: str, *arguments: Any) -> Any:
        worker, name = case.split("/")
        return self.workers[worker].do(action, name, *arguments)

    def _compare(self, *cases: str) -> None:
        print(f"timing {', '.join(cases)}", file=sys.stderr)
        calls = {case: max(2, int(SAMPLE_SECONDS / self._do("time", case, 2))) for case in cases}
        self.timer.record(lambda: {c: self._do("time", c, n) for c, n in calls.items()}, SECONDS)

    def _ms(self, case: str) -> float:
        return self.timer.times[case]["median_ms"]

    def _utilisation(self, case: str) -> float:
        return self._do("work", case)["ms_at_the_peak"] / self._ms(case)

    def _realised(self, name: str) -> float:
        full, half = f"{name}/none_halted", f"{name}/half_halted"
        all_work, work = self._do("work", full), self._do("work", half)
        self.result["saved"][name] = saved = {
            "steps": work["skipped"],
            "macs": 1 - work["ms_at_the_peak"] / all_work["ms_at_the_peak"],
            "time": 1 - self.timer.ratio(half, full),
        }
        return saved["time"] / saved["macs"]

    def _profile(self, *cases: str) -> None:
        for case in cases:
            self.result["profiles"][case] = self._do("profile", case, self.out / "profile" / case)

    def _close(self, *names: str) -> None:
        for name in names:
            self.workers[name].close()
