"""The time that halting saves in generation against the MACs, for 1 prompt and for 16."""

import sys
from typing import Any

import numpy as np

import sut
from benchmarks.generation import Generation, half_halted
from benchmarks.timing import Timer
from benchmarks.workloads import Options, Workload
from sut.config import DecodeConfig
from sut.errors import UserError
from sut.model import Transformer
from sut.model.weights import weights_of, with_weights

BATCHES, PROMPT_TOKENS, NEW_TOKENS = (1, 16), 8, 128
SAMPLING = DecodeConfig(temperature=0.8, max_new_tokens=NEW_TOKENS - 1)  # And an end token.


def run(options: Options, timer: Timer) -> dict[str, Any]:
    decode = SAMPLING.model_copy(update={"max_new_tokens": (options.tokens or NEW_TOKENS) - 1})
    if not options.run:  # Random weights would repeat one token, and so its depth.
        decode = decode.model_copy(update={"temperature": 100.0})
    model, prompts = _trained(options) if options.run else _half_halted(options, decode)
    saved, depths = {}, {}
    for batch in BATCHES:
        name, halting = f"batch_{batch}", Generation.of(model, decode, prompts[:batch])
        cases = {f"{name}_none_halted": halting.at(1.0), f"{name}_halting": halting}
        print(f"timing {', '.join(cases)}", file=sys.stderr)
        full, found = (case.run() for case in cases.values())
        timer.record(lambda cases=cases: {n: x.run().seconds for n, x in cases.items()}, 30)  # type: ignore[misc]
        saved[name] = {
            "steps": 1 - found.depths["decoder"].sum() / full.depths["decoder"].sum(),
            "macs": 1 - halting.macs(found) / halting.macs(full),
            "time": 1 - timer.ratio(*reversed(cases)),
        }
        depths[name] = np.bincount(found.depths["decoder"].ravel())[1:].tolist()
    ratios = {f"realised_{name}": x["time"] / x["macs"] for name, x in saved.items() if x["macs"]}
    shapes = {"prompt_tokens": PROMPT_TOKENS, "new_tokens": options.tokens or NEW_TOKENS}
    shapes |= {"vocabulary": model.symbols.size, **model.config.model_dump()}
    return {"ratios": ratios, "saved": saved, "tokens_by_depth": depths, "shapes": shapes}


def _half_halted(options: Options, decode: DecodeConfig) -> tuple[Transformer, list[list[int]]]:
    batch = (max(BATCHES), PROMPT_TOKENS)
    full = Workload.of("language-base", batch, options._replace(tokens=None))
    # At full strength, random attention would give all tokens of a sequence about the same depth.
    weights = weights_of(full.model)
    weights |= {
        name: x / 10 for name, x in weights.items() if name.endswith("attention.out.kernel")
    }
    full = full._replace(model=with_weights(full.model, weights))
    short = decode.model_copy(update={"max_new_tokens": 23})
    half = half_halted(full, Generation.of(full.model, short, full.ids.tolist()))
    return half.model, full.ids.tolist()


def _trained(options: Options) -> tuple[Transformer, list[list[int]]]:
    """It continues the starts of its own samples, so that no data is needed."""
    model = sut.load(str(options.run), options.overrides)
    if not model.task.scored_by_likelihood:
        raise UserError(f"{options.run} is no language model. Time it with `halting`.")
    start = model.task.encode("")
    decode = SAMPLING.model_copy(update={"max_new_tokens": PROMPT_TOKENS, "temperature": 1.0})
    samples = Generation.of(model.module, decode, [start] * max(BATCHES)).run().tokens
    return model.module, [[*start, *x][:PROMPT_TOKENS] for x in samples.tolist()]
