"""Finding the model's answers: by search, or in one pass where an answer has a known length."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sut.config import Config
from sut.data.examples import Indices, Sequences
from sut.inference.programs import Programs
from sut.inference.sampling import sample
from sut.inference.search import search
from sut.inference.tracing import Recording, record
from sut.model import PADDING
from sut.model.cost import Depths
from sut.model.transformer import Ids, Targets, joined
from sut.model.weights import Weights, abstract_model, with_weights
from sut.parallel import Partitioner
from sut.tasks import Task


class Alternatives(NamedTuple):
    """The n-best list or, for a classifier, every class. The best is first."""

    tokens: Int[np.ndarray | Array, "batch places positions"]
    log_probability: Float[np.ndarray | Array, "batch places"]  # −inf at an empty place.


class _Found(NamedTuple):
    tokens: Ids
    log_probability: Float[Array, " batch"]
    depths: dict[str, Ids]
    truncated: Bool[Array, " batch"]
    searched: dict[str, Int[Array, "batch *beam length"]]
    alternatives: Alternatives
    recording: Recording | None = None


class Answers(NamedTuple):
    """For one batch."""

    members: Indices
    tokens: Int[np.ndarray, "batch positions"]  # Padded.
    log_probability: Float[np.ndarray, " batch"]
    depths: dict[str, Depths]  # The decoder's are those of the answer that won.
    seconds: float  # Without compilation.
    truncated: Bool[np.ndarray, " batch"]  # By the length limit.
    searched: dict[str, Depths]  # As `depths`, but with every hypothesis that the decoder ran.
    alternatives: Alternatives
    recording: Recording | None = None  # Of a predictor that records.


class Predictor:
    """Weights, threshold and seeds are arguments, so changing them compiles nothing.

    If it `records`, an answer that takes one pass comes with all that its trace needs.
    """

    def __init__(
        self,
        config: Config,
        task: Task,
        partitioner: Partitioner,
        records: bool = False,
        one_length: int = 0,
    ) -> None:
        self._records = records
        self.decode, self.task, self.partitioner = config.decode, task, partitioner
        self.model = abstract_model(config.model, task.symbols)
        self._searches, self._batch_tokens = task.symbols.end is not None, config.eval.batch_tokens
        self._run = Programs(
            self._search if self._searches else self._classify, partitioner, one_length
        )
        self._run_reading = Programs(self._read, partitioner, one_length)

    def __call__(
        self, weights: Weights, sources: Sequences, threshold: float, seeds: Sequence[int]
    ) -> Iterator[Answers]:
        """There is a seed for each source."""
        tokens = self._batch_tokens // (self.decode.hypotheses if self._searches else 1)
        seeded = (Sequences.of([[seed] for seed in seeds]), lambda _: 1)
        new_tokens = self._searches and self.decode.max_new_tokens
        batches = self._run.in_batches(
            weights, threshold, tokens, sources, *seeded, new_tokens or 0
        )
        return (
            Answers(members=x.members, seconds=x.seconds, **x.results._asdict()) for x in batches
        )

    def read(self, weights: Weights, sources: Sequences, threshold: float) -> Iterator[Answers]:
        """A language model adds only its end, if any, and the probability is of the whole."""
        if self.task.block_size:  # With its start token, a block would be padded to twice its size.
            sources = Sequences(sources.tokens, sources.starts + 1, sources.lengths - 1)
        batches = self._run_reading.in_batches(weights, threshold, self._batch_tokens, sources)
        return (
            Answers(members=x.members, seconds=x.seconds, **x.results._asdict()) for x in batches
        )

    def _search(
        self, weights: Weights, threshold: Float[Array, ""], source: Ids, seeds: Targets
    ) -> _Found:
        model, allowed = with_weights(self.model, weights), jnp.asarray(self.task.answer_tokens())
        best, depths, truncated, searched, nbest = search(
            model, source, self.decode, allowed, threshold, self.partitioner.kernels, seeds[:, 0]
        )
        encoder = {} if depths is None else {"encoder": depths}
        won, ran = encoder | {"decoder": best.depths}, encoder | {"decoder": searched}
        others = Alternatives(nbest.tokens, nbest.log_probability)
        return _Found(best.tokens, best.log_probability, won, truncated, ran, others)

    def _classify(
        self, weights: Weights, threshold: Float[Array, ""], source: Ids, seeds: Targets
    ) -> _Found:
        # No answer token depends on a target token: these only mark the real ones.
        real = source[:, : self.model.target_length(source.shape[1])] != PADDING
        log_p, depths, recording = self._forward(
            weights, threshold, source, jnp.where(real, 0, PADDING)
        )
        log_p = jnp.where(self.task.answer_tokens()[None, None, : log_p.shape[2]], log_p, -jnp.inf)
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
        end = jnp.where(source[:, :1] == PADDING, PADDING, jnp.asarray(self.task.symbols.end))
        first, target = source[:, :1], joined(source, end)[:, 1:]
        if self.task.block_size:
            first, target = jnp.where(first == PADDING, PADDING, self.task.symbols.start), source
        log_p, depths, recording = self._forward(weights, threshold, first, target)
        picked = jnp.take_along_axis(log_p, target[..., None], -1)[..., 0]
        return _in_one_pass(end, picked.sum(1, where=target != PADDING), depths, recording)

    def _forward(
        self, weights: Weights, threshold: Float[Array, ""], source: Ids, target: Targets
    ) -> tuple[Float[Array, "batch targets choices"], dict[str, Ids], Recording | None]:
        model = with_weights(self.model, weights)
        output = model(source, target, threshold=threshold, kernels=self.partitioner.kernels)
        depths = {name: stack.depth for name, stack in output.stacks.items()}
        recording = record(output.stacks, source, target) if self._records else None
        return jax.nn.log_softmax(output.logits), depths, recording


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
