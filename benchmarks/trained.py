"""`halting` for a trained model: what its threshold saves on its own test sets."""

from typing import Any

import sut
from benchmarks.timing import Timer
from benchmarks.workloads import Options

EXAMPLES_IN_EACH_SPLIT = 500
FLOPS_PER_MAC = 2


def run(options: Options, timer: Timer) -> dict[str, Any]:
    model = sut.load(str(options.run), options.overrides)
    threshold = model.config.model.threshold
    splits = model.read_splits(list(model.task.test_splits), EXAMPLES_IN_EACH_SPLIT)
    cases = {"none_halted": 1.0, "at_threshold": threshold}
    scores: dict[str, dict[str, Any]] = {name: {} for name in splits}

    def one_round() -> dict[str, float]:
        for name, split in splits.items():
            # Each batch takes both thresholds in turn.
            batches = list(
                zip(*(model.answer_split(split, t) for t in cases.values()), strict=True)
            )
            for place, case in enumerate(cases):
                scores[name][case] = model.score_answers(split, [b[place] for b in batches]).scores
        return {case: total(case, "seconds") for case in cases}

    def total(case: str, score: str) -> float:
        return sum(split[case][score] for split in scores.values())

    timer.record(one_round, seconds=60)
    flops = {case: FLOPS_PER_MAC * total(case, "macs") for case in cases}
    saved = {
        "flops": 1 - flops["at_threshold"] / flops["none_halted"],
        "time": 1 - timer.ratio("at_threshold", "none_halted"),
    }
    return {
        "ratios": {"realised": saved["time"] / saved["flops"]} if saved["flops"] > 0 else {},
        "saved": {f"threshold {threshold}": saved},
        "flops": flops,
        "splits": scores,
        "shapes": model.config.model.model_dump(),
    }
