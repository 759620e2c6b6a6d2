"""Encoder time against experts, `k`, width and length, and where a dense model becomes faster."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from benchmarks.timing import Case, Timer, peak_bytes
from benchmarks.workloads import WMT_BATCH, Options, Workload

# Every step costs the same, so two stand for six. An encoder's time does not depend on the words.
SMALL = ("model.steps=2", "data.vocabulary_size=4000")
# Each preset's width and hidden size, in units of SUT base's width.
MODELS = {
    "sut": ("wmt14-base", 1, 1),
    "ut": ("wmt14-ut-base", 2, 6),
    "transformer": ("wmt14-transformer-base", 1, 4),
}
EXPERTS, TOP_K = (12, 48), (1, 2, 4, 8, 12, 24)
WIDTH, LENGTH = 512, 32
WIDTHS, LENGTHS = (32, 128, WIDTH), (LENGTH, 128, 10 * LENGTH)
TOKENS_FOR_EXPERTS = 8192


def run(options: Options, timer: Timer) -> dict[str, Any]:
    many = options._replace(tokens=options.tokens or TOKENS_FOR_EXPERTS)
    banks = {n: _workload("sut", many, "model.steps=1", *_both("experts", n)) for n in EXPERTS}
    timer.compare({f"encode_{n}_experts": w.encode() for n, w in banks.items()}, 10)
    timer.compare({f"train_{n}_experts": w.train_encoder() for n, w in banks.items()}, 10)

    @cache
    def encode(model: str, k: int | None, width: int, length: int) -> Case:
        top_k = _both("top_k", k) if k else []
        workload = _workload(model, options, *top_k, width=width, length=length)
        return (workload if model == "sut" else workload.fastest(Workload.encode, timer)).encode()

    curves = {
        "k": _sweep(
            timer, "k", TOP_K, lambda m, k: encode(m, k if m == "sut" else None, WIDTH, LENGTH)
        ),
        "width": _sweep(timer, "width", WIDTHS, lambda m, n: encode(m, None, n, LENGTH)),
        "length": _sweep(timer, "length", LENGTHS, lambda m, n: encode(m, None, WIDTH, n)),
    }
    few, deep = (_workload("sut", options, f"model.steps={n}").encode() for n in (6, 48))
    memory = [peak_bytes(timer.compiled(case).program) for case in (few, deep)]
    return {
        "ratios": {
            "time_at_48_over_12_experts": timer.ratio("train_48_experts", "train_12_experts"),
            "encode_time_at_48_over_12_experts": timer.ratio(
                "encode_48_experts", "encode_12_experts"
            ),
            "inference_memory_at_48_over_6_steps": memory[1] / memory[0],
        },
        "curves": curves,
        "dense_is_faster_at": {
            axis: {
                dense: [x for x, name in points.items() if timer.ratio(name, models["sut"][x]) < 1]
                for dense, points in models.items()
                if dense != "sut"
            }
            for axis, models in curves.items()
        },
        "shapes": {
            "experts": banks[EXPERTS[0]].describe(),
            "others": _workload("sut", options).describe(),
        },
    }


def _sweep(
    timer: Timer, axis: str, values: Sequence[int], make: Callable[[str, int], Case]
) -> dict[str, dict[int, str]]:
    """For each model, the name of its case at each value. A dense model has one for every `k`."""
    cases, names = {}, {model: dict.fromkeys(values, "") for model in MODELS}
    for model in MODELS:
        for value in values:
            name = f"{model}_{axis}" + ("" if axis == "k" and model != "sut" else f"_{value}")
            names[model][value], cases[name] = name, make(model, value)
    timer.compare(cases, 10)
    return names


def _workload(
    model: str, options: Options, *overrides: str, width: int = WIDTH, length: int = LENGTH
) -> Workload:
    preset, widths, hiddens = MODELS[model]
    sizes = (
        f"model.width={widths * width}",
        f"model.feed_forward.hidden={hiddens * width}",
        f"model.attention.head_dim={width // 8}",
    )
    batch = (WMT_BATCH[0] * WMT_BATCH[1] // length, length)
    return Workload.of(preset, batch, options, *SMALL, *sizes, *overrides)


def _both(key: str, value: int) -> list[str]:
    return [f"model.{layer}.{key}={value}" for layer in ("attention", "feed_forward")]
