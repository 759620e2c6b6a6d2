"""Generation beside CTranslate2 and llama.cpp, where those are installed. Weights are random."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from benchmarks import ctranslate, llama_cpp
from benchmarks.generation import Generation, half_halted
from benchmarks.timing import Timer
from benchmarks.workloads import Options, Workload
from sut.config import DecodeConfig

SENTENCES, SENTENCE_TOKENS = 32, 32
PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 16, 16, 64
SMOL_LM2_135M = (
    *("data.vocabulary_size=49152", "model.width=576", "model.steps=30", "model.tied=false"),
    *("model.halting=false", "model.norm_type=rms", "model.bias=false"),
    *("model.attention.heads=9", "model.attention.kv_heads=3", "model.scale_embeddings=false"),
    *("model.feed_forward.hidden=1536", "model.feed_forward.activation=swiglu"),
)
Cases = dict[str, Callable[[], float]]  # Each runs once, and gives its seconds.


def run(options: Options, timer: Timer) -> dict[str, Any]:
    ratios = _translation(options, timer) | _language(options, timer)
    shapes = {"sentences": [SENTENCES, SENTENCE_TOKENS], "prompts": [PROMPTS, PROMPT_TOKENS]}
    return {"ratios": ratios, "shapes": shapes | {"new_tokens": NEW_TOKENS}}


def _translation(options: Options, timer: Timer) -> dict[str, float]:
    batch, ratios = (SENTENCES, SENTENCE_TOKENS), dict[str, float]()
    dense, sparse = (
        Workload.of(x, batch, options) for x in ("wmt14-transformer-base", "wmt14-base")
    )
    for name, beam, sources in (
        ("beam", 4, dense.ids.tolist()),
        ("greedy", 1, dense.ids[:1].tolist()),
    ):
        decode = DecodeConfig(beam=beam, length_ratio=0, length_extra=SENTENCE_TOKENS)
        ours = {"transformer": Generation.of(dense.model, decode, sources)}
        if beam > 1:
            trial = Generation.of(sparse.model, decode, sources)
            ours["half_halted_sut"] = trial.with_weights_of(half_halted(sparse, trial))
        with ExitStack() as stack:
            theirs = ctranslate.cases(dense.model, sources, beam, SENTENCE_TOKENS, stack)
            ratios |= _compare(name, ours, theirs, timer)
    return ratios


def _language(options: Options, timer: Timer) -> dict[str, float]:
    workload = Workload.of("language-base", (PROMPTS, PROMPT_TOKENS), options, *SMOL_LM2_135M)
    decode, ratios = DecodeConfig(beam=1, max_new_tokens=NEW_TOKENS - 1), dict[str, float]()
    with ExitStack() as stack:
        files = llama_cpp.convert(workload.model, stack)
        for prompts in (workload.ids[:1].tolist(), workload.ids.tolist()):
            ours = {"smol_lm": Generation.of(workload.model, decode, prompts)}
            # It counts neither the last token of a prompt nor the last that it writes.
            theirs = llama_cpp.cases(files, len(prompts), PROMPT_TOKENS, NEW_TOKENS - 1)
            ratios |= _compare(f"batch_{len(prompts)}", ours, theirs, timer)
    return ratios


def _compare(
    name: str, ours: dict[str, Generation], theirs: Cases, timer: Timer
) -> dict[str, float]:
    """How many times as fast each of ours is as each of theirs."""
    cases = {model: lambda x=x: x.run().seconds for model, x in ours.items()} | theirs
    print(f"timing {name}: {', '.join(cases)}", file=sys.stderr)
    for warm_up in ours.values():
        warm_up.run()
    timer.record(lambda: {f"{name}_{case}": run() for case, run in cases.items()}, 25)
    return {
        f"{name}_{model}_over_{peer}": timer.ratio(f"{name}_{peer}", f"{name}_{model}")
        for model in ours
        for peer in theirs
    }
