"""Finding the model's answers: by search, or in one pass where an answer has a known length."""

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
from sut.inference.programs import Programs
from sut.inference.search import beam_search
from sut.model import PADDING
from sut.model.transformer import Ids, joined
from sut.model.weights import Weights, blueprint, with_weights
from sut.parallel import Layout
from sut.tasks import Task

_Found = tuple[Ids, Float[Array, " batch"], dict[str, Ids]]


class Answers(NamedTuple):
    """For one batch."""

    members: Indices
    tokens: Int[np.ndarray, "batch positions"]  # Padded.
    log_probability: Float[np.ndarray, " batch"]
    depths: dict[str, Depths]  # The decoder's are those of the answer that won.
    seconds: float  # Without compilation.


class Answerer:
    """Weights and threshold are arguments, so changing them compiles nothing."""

    def __init__(self, config: Config, task: Task, layout: Layout) -> None:
        self.config, self.task, self.kernels = config, task, layout.kernels
        self.model = blueprint(config.model, task.symbols)
        searches = task.symbols.end is not None
        per_device = config.eval.batch_tokens // (config.decode.beam if searches else 1)
        self._batch_tokens = per_device * layout.mesh.size
        self._run = Programs(self._search if searches else self._classify, layout)
        self._run_reading = Programs(self._read, layout)

    def __call__(
        self, weights: Weights, sources: Sequences, threshold: float, reading: bool = False
    ) -> Iterator[Answers]:
        """In `reading`, a language model adds only its end, and the probability is of the whole."""
        run = self._run_reading if reading else self._run
        for members, rows, length in inference_batches(sources.lengths, self._batch_tokens):
            found, seconds = run(weights, threshold, sources.select(members).padded(rows, length))
            tokens, log_probability, depths = jax.tree.map(itemgetter(slice(len(members))), found)
            yield Answers(members, tokens, log_probability, depths, seconds)

    def _search(self, weights: Weights, threshold: Float[Array, ""], source: Ids) -> _Found:
        model, allowed = with_weights(self.model, weights), jnp.asarray(self.task.answer_tokens())
        best, depths = beam_search(
            model, source, self.config.decode, allowed, threshold, self.kernels
        )
        encoder = {} if depths is None else {"encoder": depths}
        return best.tokens, best.log_probability, encoder | {"decoder": best.depths}

    def _classify(self, weights: Weights, threshold: Float[Array, ""], source: Ids) -> _Found:
        # No answer token depends on a target token: these only mark the real ones.
        real = source[:, : self.model.target_length(source.shape[1])] != PADDING
        log_p, depths = self._forward(weights, threshold, source, jnp.where(real, 0, PADDING))
        log_p = jnp.where(self.task.answer_tokens()[None, None, : log_p.shape[2]], log_p, -jnp.inf)
        return jnp.where(real, log_p.argmax(2), PADDING), log_p.max(2).sum(1, where=real), depths

    def _read(self, weights: Weights, threshold: Float[Array, ""], source: Ids) -> _Found:
        end = jnp.where(source[:, :1] == PADDING, PADDING, jnp.asarray(self.task.symbols.end))
        target = joined(source, end)[:, 1:]
        log_p, depths = self._forward(weights, threshold, source[:, :1], target)
        picked = jnp.take_along_axis(log_p, target[..., None], -1)[..., 0]
        return end, picked.sum(1, where=target != PADDING), depths

    def _forward(
        self, weights: Weights, threshold: Float[Array, ""], source: Ids, target: Ids
    ) -> tuple[Float[Array, "batch targets choices"], dict[str, Ids]]:
        model = with_weights(self.model, weights)
        output = model(source, target, threshold=threshold, kernels=self.kernels)
        return jax.nn.log_softmax(output.logits), {n: s.depth for n, s in output.stacks.items()}
