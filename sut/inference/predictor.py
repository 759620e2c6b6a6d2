"""What takes one pass: the answer of a classifier or a tagger, and the likelihood of a text."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sut.config import DecodeConfig
from sut.data.examples import Indices, Sequences
from sut.inference.answers import Alternatives, Answers, require_finite, without_blanks
from sut.inference.programs import Batched, Programs
from sut.inference.recording import Recording, record
from sut.inference.sampling import Seeds, sample
from sut.model import PADDING, Transformer
from sut.model.transformer import Ids, Targets, joined
from sut.model.weights import Weights, with_weights
from sut.parallel import Partitioner
from sut.tasks.codec import Codec


class _Found(NamedTuple):
    tokens: Ids
    log_probability: Float[Array, " batch"]
    depths: dict[str, Ids]
    truncated: Bool[Array, " batch"]
    searched: dict[str, Int[Array, "batch *beam length"]]
    alternatives: Alternatives
    recording: Recording | None = None
    token_log_probabilities: Float[Array, "batch positions"] | None = None


class Predictor:
    """Weights, threshold and seeds are arguments, so changing them compiles nothing.

    If it `records`, an answer comes with all that its trace needs.
    """

    def __init__(
        self,
        model: Transformer,
        codec: Codec,
        decode: DecodeConfig,
        partitioner: Partitioner,
        batch_tokens: int,
        records: bool = False,
        padded_length: int = 0,
    ) -> None:
        """`model` has shapes in place of weights."""
        self.model, self.codec, self.decode, self.partitioner = model, codec, decode, partitioner
        self._batch_tokens, self._records = batch_tokens, records
        self._answering = Programs(self._classify, partitioner, padded_length)
        self._reading = Programs(self._read, partitioner, padded_length)

    def answer(
        self, weights: Weights, inputs: Sequence[list[int]], threshold: float, seeds: Seeds
    ) -> Iterator[Answers]:
        """Each batch is run when it is asked for. Blank inputs are in none."""
        places, sources = without_blanks(inputs)
        drawn = [[seeds(inputs[place]) if self.decode.temperature else 0] for place in places]
        batches = self._answering.in_batches(
            weights, threshold, self._batch_tokens, sources, Sequences.of(drawn), lambda _: 1
        )
        return _answers(batches, places)

    def read(
        self, weights: Weights, inputs: Sequence[list[int]], threshold: float
    ) -> Iterator[Answers]:
        """A language model reads each input, and gives its probability with any end token."""
        places, sources = without_blanks(inputs)
        if self.codec.block_size:
            # With its start token, a block would be padded to twice its size.
            sources = Sequences(sources.tokens, sources.starts + 1, sources.lengths - 1)
        batches = self._reading.in_batches(weights, threshold, self._batch_tokens, sources)
        return _answers(batches, places)

    def _classify(
        self, weights: Weights, threshold: Float[Array, ""], source: Ids, seeds: Targets
    ) -> _Found:
        # No answer token depends on a target token: these only mark the real ones.
        real = source[:, : self.model.target_length(source.shape[1])] != PADDING
        log_p, depths, recording = self._forward(
            weights, threshold, source, jnp.where(real, 0, PADDING)
        )
        log_p = jnp.where(self.codec.answer_tokens()[None, None, : log_p.shape[2]], log_p, -jnp.inf)
        chosen = log_p.argmax(2)
        if self.decode.temperature:
            places = jnp.broadcast_to(jnp.arange(real.shape[1])[None], real.shape)
            draw = jax.vmap(lambda x, place: sample(x, self.decode, seeds[:, 0], place), 1, 1)
            chosen = draw(log_p, places)
        picked = jnp.take_along_axis(log_p, chosen[..., None], 2)[..., 0]
        found = _in_one_pass(
            jnp.where(real, chosen, PADDING), picked.sum(1, where=real), depths, recording
        )
        if self.model.config.layout == "tagger":
            return found
        ranked, classes = jax.lax.top_k(log_p[:, 0], log_p.shape[2])
        return found._replace(alternatives=Alternatives(classes[..., None], ranked))

    def _read(self, weights: Weights, threshold: Float[Array, ""], source: Ids) -> _Found:
        end = jnp.where(source[:, :1] == PADDING, PADDING, jnp.asarray(self.codec.symbols.end))
        first, target = source[:, :1], joined(source, end)[:, 1:]
        if self.codec.block_size:
            first, target = jnp.where(first == PADDING, PADDING, self.codec.symbols.start), source
        log_p, depths, recording = self._forward(weights, threshold, first, target)
        picked = jnp.take_along_axis(log_p, target[..., None], -1)[..., 0]
        found = _in_one_pass(end, picked.sum(1, where=target != PADDING), depths, recording)
        return found._replace(token_log_probabilities=picked)

    def _forward(
        self, weights: Weights, threshold: Float[Array, ""], source: Ids, target: Targets
    ) -> tuple[Float[Array, "batch targets choices"], dict[str, Ids], Recording | None]:
        model = with_weights(self.model, weights)
        output = model(source, target, threshold=threshold, kernels=self.partitioner.kernels)
        depths = {name: stack.depth for name, stack in output.stacks.items()}
        recording = record(output.stacks, source, target) if self._records else None
        return jax.nn.log_softmax(output.logits), depths, recording


def _answers(batches: Iterator[Batched], places: Indices) -> Iterator[Answers]:
    for members, found, seconds in batches:
        require_finite(found.log_probability)
        yield Answers(members=places[members], seconds=seconds, **found._asdict())


def _in_one_pass(
    tokens: Ids,
    log_probability: Float[Array, " batch"],
    depths: dict[str, Ids],
    recording: Recording | None,
) -> _Found:
    only = Alternatives(tokens[:, None], log_probability[:, None])
    return _Found(
        tokens, log_probability, depths, jnp.zeros(len(tokens), bool), depths, only, recording
    )
