"""How likely the model finds given targets, each token being fed the true ones before it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sut.config import Config
from sut.data.batching import inference_batches
from sut.data.examples import Examples
from sut.inference.programs import Programs
from sut.model import PADDING, Symbols
from sut.model.weights import Weights, blueprint, with_weights
from sut.parallel import Layout


class Likelihoods(NamedTuple):
    log_probability: Float[np.ndarray, " examples"]
    exact: Bool[np.ndarray, " examples"]  # Whether greedy decoding would give the target.
    steps: Int[np.ndarray, " examples"]
    tokens: Int[np.ndarray, " examples"]  # Those that took the steps.


class Scorer:
    def __init__(self, config: Config, symbols: Symbols, layout: Layout) -> None:
        self.model = blueprint(config.model, symbols)
        self.kernels = layout.kernels
        self._batch_tokens = config.eval.batch_tokens * layout.mesh.size
        self._run = Programs(self._forward, layout)

    def __call__(self, weights: Weights, examples: Examples, threshold: float) -> Likelihoods:
        found = Likelihoods(*(np.zeros(len(examples), kind) for kind in (float, bool, int, int)))
        for members, rows, length in inference_batches(examples.lengths, self._batch_tokens):
            chosen = examples.select(members)
            target = chosen.target.padded(rows, self.model.target_length(length))
            results, _ = self._run(weights, threshold, chosen.source.padded(rows, length), target)
            for whole, part in zip(found, results, strict=True):
                whole[members] = part[: len(members)]
        return found

    def _forward(
        self,
        weights: Weights,
        threshold: Float[Array, ""],
        source: Int[Array, "batch length"],
        target: Int[Array, "batch targets"],
    ) -> tuple[Array, ...]:
        model = with_weights(self.model, weights)
        output = model(source, target, threshold=threshold, kernels=self.kernels)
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
