"""Running the model on inputs whose answer is a single token."""

import time
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sut.config import Config
from sut.data.batching import inference_batches
from sut.data.examples import Indices, Sequences
from sut.inference.cost import Depths
from sut.model import PADDING, Symbols
from sut.model.weights import Weights, blueprint, with_weights


class Answers(NamedTuple):
    """For one batch."""

    members: Indices
    log_probabilities: Float[np.ndarray, "batch classes"]
    depths: dict[str, Depths]
    seconds: float  # Without compilation.


class Answerer:
    """Compiles once for each batch shape. Weights and threshold are arguments."""

    def __init__(self, config: Config, symbols: Symbols) -> None:
        self.model = blueprint(config.model, symbols)
        self.batch_tokens = config.eval.batch_tokens
        self._compiled: dict[tuple[int, ...], jax.stages.Compiled] = {}

    def __call__(self, weights: Weights, sources: Sequences, threshold: float) -> Iterator[Answers]:
        for members, rows, length in inference_batches(sources.lengths, self.batch_tokens):
            arguments = (
                weights,
                sources.select(members).padded(rows, length),
                np.float32(threshold),
            )
            if (rows, length) not in self._compiled:
                program = jax.jit(self._forward).lower(*arguments).compile()
                jax.block_until_ready(program(*arguments))  # The first call sets up its kernels.
                self._compiled[rows, length] = program
            start = time.perf_counter()
            results = jax.device_get(self._compiled[rows, length](*arguments))
            seconds = time.perf_counter() - start
            log_probabilities, depths = jax.tree.map(itemgetter(slice(len(members))), results)
            yield Answers(members, log_probabilities, depths, seconds)

    def _forward(
        self, weights: Weights, source: Int[Array, "batch length"], threshold: Float[Array, ""]
    ) -> tuple[Float[Array, "batch classes"], dict[str, Int[Array, "batch _"]]]:
        # The first answer token depends on no target token: this only marks the real rows.
        target = jnp.where(source[:, :1] == PADDING, PADDING, 0)
        output = with_weights(self.model, weights)(source, target, threshold=threshold)
        scores = jax.nn.log_softmax(output.logits[:, 0])[:, : self.model.symbols.classes]
        return scores, {name: stack.depth for name, stack in output.stacks.items()}
