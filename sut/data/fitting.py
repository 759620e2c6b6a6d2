"""Whether examples fit what a model can take."""

import numpy as np

from sut.config import ModelConfig
from sut.data.examples import Examples
from sut.errors import LineError, UserError


def longest_by_stack(config: ModelConfig, examples: Examples) -> dict[str, int]:
    source, target = examples.source.lengths, examples.target.lengths
    decoded = source + target - 1 if config.layout == "decoder" else target
    lengths = {"encoder": source, "decoder": decoded}
    return {stack: int(lengths[stack].max(initial=0)) for stack in config.stacks}


def check_length(config: ModelConfig, length: int) -> None:
    if (most := config.attention.most_tokens) and length > most:
        raise UserError(
            f"a sequence has {length} tokens, and the masks of model.attention.pattern cover "
            f"{most}. Use shorter inputs, or train with larger masks."
        )


def check_examples(config: ModelConfig, examples: Examples) -> None:
    check_length(config, max(longest_by_stack(config, examples).values()))
    if config.layout != "tagger":
        return
    excess = examples.target.lengths - examples.source.lengths
    for row in np.flatnonzero(excess).tolist():
        fault = f"{abs(excess[row])} too {'many' if excess[row] > 0 else 'few'} tags"
        raise LineError("targets", row + 1, f"{fault}. Give one for each token of the source.")
