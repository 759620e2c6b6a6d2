"""Beam search with WMT base and its full output layer, with none and half of its steps halted."""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.timing import Case, Timer
from benchmarks.workloads import Options, StackDepths, Workload
from sut.config import DecodeConfig
from sut.inference.search import search
from sut.kernels import select_kernels
from sut.model import Transformer
from sut.model.packing import Packed, pack
from sut.model.transformer import Ids

BATCH = (32, 32)
SEARCH = DecodeConfig(beam=4, length_ratio=0, length_extra=32)


def case(workload: Workload) -> Case:
    return Case(_decode, (*workload, _pack(workload.model)))


def run(options: Options, timer: Timer) -> dict[str, Any]:
    full = Workload.of("wmt14-base", BATCH, options)
    half = full.half_halted(case, timer)
    timer.compare({"none_halted": case(full), "half_halted": case(half)}, 90)
    depths = timer.call(case(half))[-1]
    return {
        "ratios": {"speedup_from_halting": timer.ratio("none_halted", "half_halted")},
        "saved": {name: {"steps": half.steps_skipped({name: x})} for name, x in depths.items()},
        "shapes": {**full.describe(), "beam": SEARCH.beam, "output_tokens": SEARCH.length_extra},
    }


@jax.jit
def _pack(model: Transformer) -> Packed:
    return pack(model, select_kernels(model.config.kernels))


def _decode(model: Transformer, source: Ids, packed: Packed) -> tuple[Ids, StackDepths]:
    never_ends = jnp.ones(model.symbols.size, bool).at[model.symbols.end].set(False)
    threshold = model.config.threshold
    best, depths, *_ = search(model, source, SEARCH, never_ends, threshold, packed=packed)
    assert depths is not None
    return best.tokens, {"encoder": depths, "decoder": best.depths}
