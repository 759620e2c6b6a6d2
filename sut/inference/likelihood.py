"""How likely the model finds given targets, each token being fed the true ones before it."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sut.config import ModelConfig
from sut.data.examples import Examples, Sequences
from sut.data.lengths import check_examples
from sut.errors import UserError
from sut.inference.programs import Programs
from sut.model import PADDING, Transformer
from sut.model.weights import Weights, with_weights
from sut.parallel import Partitioner
from sut.system.text import encode_lines
from sut.tasks.codec import Codec


class Likelihoods(NamedTuple):
    log_probability: Float[np.ndarray, " examples"]
    exact: Bool[np.ndarray, " examples"]  # Whether greedy decoding would give the target.
    steps: Int[np.ndarray, " examples"]
    tokens: Int[np.ndarray, " examples"]  # Those that took the steps.


class Scorer:
    def __init__(self, model: Transformer, partitioner: Partitioner, batch_tokens: int) -> None:
        """`model` has shapes in place of weights."""
        self.model, self.partitioner, self._batch_tokens = model, partitioner, batch_tokens
        self._run = Programs(self._forward, partitioner)

    def __call__(self, weights: Weights, examples: Examples, threshold: float) -> Likelihoods:
        found = Likelihoods(*(np.zeros(len(examples), kind) for kind in (float, bool, int, int)))
        sides = (examples.source, examples.target, self.model.target_length)
        for batch in self._run.in_batches(weights, threshold, self._batch_tokens, *sides):
            for whole, part in zip(found, batch.results, strict=True):
                whole[batch.members] = part
        return found

    def _forward(
        self,
        weights: Weights,
        threshold: Float[Array, ""],
        source: Int[Array, "batch length"],
        target: Int[Array, "batch targets"],
    ) -> tuple[Array, ...]:
        model = with_weights(self.model, weights)
        output = model(source, target, threshold=threshold, kernels=self.partitioner.kernels)
        real, log_p = target != PADDING, jax.nn.log_softmax(output.logits)
        picked = jnp.take_along_axis(log_p, target[..., None], -1)[..., 0]
        right = log_p[..., : self.model.symbols.classes].argmax(-1) == target
        depths = jnp.concatenate([stack.depth for stack in output.stacks.values()], axis=1)
        return (
            picked.sum(1, where=real),
            right.all(1, where=real),
            depths.sum(1),
            (depths > 0).sum(1),
        )


def encode_pairs(
    codec: Codec,
    config: ModelConfig,
    sources: Sequence[str],
    targets: Sequence[str],
    origins: tuple[str, str],
) -> Examples:
    """Errors call the two lists by their `origins`."""
    if len(sources) != len(targets):
        raise UserError(f"there are {len(sources)} sources but {len(targets)} targets.")
    examples = Examples(
        Sequences.of(encode_lines(codec.encode, sources, origins[0])),
        Sequences.of(encode_lines(codec.encode_target, targets, origins[1])),
    )
    check_examples(config, examples, origins[1])
    return examples
