"""How likely a language model finds continuations. Only their tokens pass the output layer."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sut.config import Config
from sut.data.examples import Sequences
from sut.inference.answers import require_finite
from sut.inference.likelihood import Likelihoods
from sut.inference.programs import Programs
from sut.inference.trained import TrainedModel
from sut.model import PADDING, Transformer
from sut.model.transformer import Ids
from sut.model.weights import Weights, abstract_model, with_weights
from sut.system.progress import progress

Pair = tuple[list[int], list[int]]  # A context, which is not empty, and its continuation.
_PADDED_LENGTH = 128  # Shorter rows share one program. A deep model takes long to compile.
_CHUNK = 128  # Tokens whose logits exist at once.


def context_length(config: Config) -> int:
    """The most tokens that a language model is made to read at once."""
    data, attention = config.data, config.model.attention
    if data.block_size and attention.pattern == "dense":
        return data.block_size
    return attention.max_tokens or max(data.max_length, data.block_size or 0)


class ContinuationScorer:
    def __init__(self, model: TrainedModel) -> None:
        self._model, self._context = model, context_length(model.config)
        self._shapes = abstract_model(model.config.model, model.task.symbols)
        self._run = Programs(self._forward, model.partitioner, min(_PADDED_LENGTH, self._context))

    def __call__(self, pairs: Sequence[Pair]) -> Likelihoods:
        """A context loses its beginning if it must. A long continuation is read in windows."""
        model, owners, rows, counts = self._model, [], [], []
        for owner, pair in enumerate(pairs):
            for row, count in _windows(*pair, self._context):
                owners.append(owner)
                rows.append(row)
                counts.append(count)
        found = Likelihoods(*(np.zeros(len(pairs), kind) for kind in (float, bool, int, int)))
        found.exact[:] = True
        # The first token goes apart, so that a whole context of 2ⁿ is not padded to twice that.
        heads = Sequences.of([[row[0], count] for row, count in zip(rows, counts, strict=True)])
        batches = self._run.in_batches(
            model.weights,
            model.config.model.threshold,
            model.config.eval.batch_tokens,
            Sequences.of([row[1:] for row in rows]),
            heads,
            lambda _: 2,
        )
        with progress("scoring", len(rows)) as advance:
            for members, results, _ in batches:
                combine = (np.add, np.logical_and, np.add, np.add)
                for operation, whole, part in zip(combine, found, results, strict=True):
                    operation.at(whole, np.take(owners, members), part)
                advance(len(members))
        require_finite(found.log_probability)
        return found

    def _forward(
        self, weights: Weights, threshold: Float[Array, ""], rest: Ids, heads: Int[Array, "batch 2"]
    ) -> tuple[Array, ...]:
        """`heads` has each row's first token, and how many of its last are to be scored."""
        model, kernels = with_weights(self._shapes, weights), self._model.partitioner.kernels
        states, stacks = model.read_out(heads[:, :1], rest, threshold=threshold, kernels=kernels)
        real = rest != PADDING
        scored = real & (jax.lax.cumsum(real.astype(int), 1, reverse=True) <= heads[:, 1:])
        log_p, greedy = self._score_tokens(model, states, rest, scored)
        depth = stacks["decoder"].depth
        return (
            log_p.sum(1, where=scored),
            greedy.all(1, where=scored),
            depth.sum(1),
            (depth > 0).sum(1),
        )

    def _score_tokens(
        self,
        model: Transformer,
        states: Float[Array, "batch length width"],
        targets: Ids,
        scored: Bool[Array, "batch length"],
    ) -> tuple[Float[Array, "batch length"], Bool[Array, "batch length"]]:
        """Each scored token's log-probability, and whether it was the likeliest."""
        output_layer, count = model.output_layer(), scored.sum()
        rows, columns = jnp.nonzero(scored, size=scored.size + _CHUNK, fill_value=scored.shape)

        def score_chunk(number: Int[Array, ""], found: tuple[Array, Array]) -> tuple[Array, Array]:
            at = tuple(
                jax.lax.dynamic_slice(x, [number * _CHUNK], [_CHUNK]) for x in (rows, columns)
            )
            live = self._model.partitioner.kernels((at[0] < len(scored))[None])
            logits, wanted = output_layer(states[at][None], live)[0], targets[at]
            log_p = logits[jnp.arange(_CHUNK), wanted] - jax.nn.logsumexp(logits, axis=1)
            return found[0].at[at].set(log_p), found[1].at[at].set(logits.argmax(1) == wanted)

        blank = jnp.zeros(scored.shape), jnp.zeros(scored.shape, bool)
        return jax.lax.fori_loop(0, -(-count // _CHUNK), score_chunk, blank)


def _windows(
    context: list[int], continuation: list[int], length: int
) -> Iterator[tuple[list[int], int]]:
    """Rows of up to `length` inputs and one last token, with how many at their end are new."""
    whole = context + continuation
    for start in range(len(context), len(whole), length):
        stop = min(start + length, len(whole))
        yield whole[max(stop - length - 1, 0) : stop], stop - start
