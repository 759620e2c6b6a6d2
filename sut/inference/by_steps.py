"""A tagger's answers when its loop is cut short."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Float

from sut.data.examples import Sequences
from sut.inference.programs import Programs
from sut.inference.trained import TrainedModel
from sut.model import Transformer
from sut.model.depth import Unrolling
from sut.model.transformer import Ids
from sut.model.weights import Weights, with_weights


class CutShort:
    """The number of steps is an argument, so one program serves them all."""

    def __init__(self, model: TrainedModel) -> None:
        self._model = model
        self._programs = Programs(partial(self._tag, model.module), model.partitioner)

    def __call__(self, inputs: Sequence[list[int]], steps: int) -> list[list[int]]:
        """The labels of each input after at most `steps` steps."""
        model, config = self._model, self._model.config
        sides = Sequences.of(inputs), Sequences.of([[steps]] * len(inputs))
        batches = self._programs.in_batches(
            model.weights, config.model.threshold, config.eval.batch_tokens, *sides, lambda _: 1
        )
        found = {n: row for x in batches for n, row in zip(x.members, x.results, strict=True)}
        return [found[n][: len(ids)].tolist() for n, ids in enumerate(inputs)]

    def _tag(
        self,
        shapes: Transformer,
        weights: Weights,
        threshold: Float[Array, ""],
        source: Ids,
        steps: Ids,
    ) -> Ids:
        model, kernels = with_weights(shapes, weights), self._model.partitioner.kernels
        states, _ = model.read_out(
            source, threshold=threshold, kernels=kernels, unrolling=Unrolling(jnp.max(steps))
        )
        return model.logits(states, None).argmax(-1)
