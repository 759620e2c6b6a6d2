"""Encoder time against experts, `k`, width and length, and where a dense model becomes faster."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from benchmarks.timing import Timer, peak_bytes
from benchmarks.workloads import WMT_BATCH, Options, Workload

# Every step costs the same, so two stand for six. An encoder's time does not depend on the words.
SMALL = ("model.steps=2", "data.vocabulary_size=4000")
# Each preset's width and hidden size, in units of SUT base's width.
MODELS = {
    "sut": ("wmt14-base", 1, 1),
    "ut": ("wmt14-ut-base", 2, 6),
    "transformer": ("wmt14-transformer-base", 1, 4),
}
EXPERTS, TOP_K = (12, 48), (1, 2, 4, 8, 12, 16, 24)
WIDTHS, LENGTHS = (32, 128, 512), (32, 128, 320)
TOKENS_FOR_EXPERTS = 8192


def run(options: Options, timer: Timer) -> dict[str, Any]:
    many = options._replace(tokens=options.tokens or TOKENS_FOR_EXPERTS)
    banks = {n: _workload("sut", many, *_both_layers("experts", n)) for n in EXPERTS}
    timer.compare({f"encode_{n}_experts": w.encode() for n, w in banks.items()}, 10)
    timer.compare({f"train_{n}_experts": w.train_encoder() for n, w in banks.items()}, 10)

    def by_k(model: str, k: int) -> Workload:
        return _workload(model, options, *_both_layers("top_k", k) * (model == "sut"))

    sweep = partial(_sweep, timer)
    curves = {
        "k": sweep("k", TOP_K, by_k, fixed_baselines=True),
        "width": sweep("width", WIDTHS, lambda model, n: _workload(model, options, width=n)),
        "length": sweep("length", LENGTHS, lambda model, n: _workload(model, options, length=n)),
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
        "shapes": {"experts": banks[EXPERTS[0]].describe(), "others": by_k("sut", 4).describe()},
    }


def _sweep(
    timer: Timer,
    axis: str,
    values: Sequence[int],
    make: Callable[[str, int], Workload],
    fixed_baselines: bool = False,
) -> dict[str, dict[int, str]]:
    """For each model, the name of its case at each value."""
    cases, names = {}, {model: dict.fromkeys(values, "") for model in MODELS}
    for model in MODELS:
        for value in values:
            name = f"{model}_{axis}" + ("" if fixed_baselines and model != "sut" else f"_{value}")
            names[model][value] = name
            if name not in cases:
                workload = make(model, value)
                best = workload if model == "sut" else workload.fastest(Workload.encode, timer)
                cases[name] = best.encode()
    timer.compare(cases, 10)
    return names


def _workload(
    model: str, options: Options, *overrides: str, width: int = 512, length: int = 32
) -> Workload:
    preset, widths, hiddens = MODELS[model]
    sizes = (
        f"model.width={widths * width}",
        f"model.feed_forward.hidden={hiddens * width}",
        f"model.attention.head_dim={width // 8}",
    )
    batch = (WMT_BATCH[0] * WMT_BATCH[1] // length, length)
    return Workload.of(preset, batch, options, *SMALL, *sizes, *overrides)


def _both_layers(key: str, value: int) -> list[str]:
    return [f"model.{layer}.{key}={value}" for layer in ("attention", "feed_forward")]
