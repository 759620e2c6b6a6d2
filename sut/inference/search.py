"""Beam search, and sampling. With a beam of 1 the search is greedy."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sut.config import DecodeConfig
from sut.data.lengths import answer_limits, longest_answer
from sut.inference.sampling import sample
from sut.kernels import Kernels, Live, select_kernels
from sut.model import PADDING, Transformer
from sut.model.decoding import CachedDecoder, KVCache
from sut.model.weights import cast_hidden_matrices

TOKENS_PER_DECISION = 8  # On a GPU, the host must wait for each decision to go on.


class Hypotheses(NamedTuple):
    tokens: Int[Array, "batch *beam positions"]  # With the end token, then padding.
    depths: Int[Array, "batch *beam positions"]  # The steps that went into each of those tokens.
    log_probability: Float[Array, " batch *beam"]  # −inf marks an empty place in the beam.


class Found(NamedTuple):
    best: Hypotheses
    source_depths: Int[Array, "batch length"] | None
    # The answer reached the length limit, or won only because a likelier one was cut off there.
    truncated: Bool[Array, " batch"]
    searched: Int[Array, "batch beam positions"]  # The steps run in each place of the beam.
    nbest: Hypotheses  # Best first.


class _Search(NamedTuple):
    position: Int[Array, ""]
    last: Int[Array, "batch beam"]
    open: Hypotheses
    cache: KVCache
    ended: Hypotheses  # The best so far, in order.
    scores: Float[Array, "batch nbest"]
    cut_off: Float[Array, " batch"]  # The log-probability of the likeliest that was made to end.
    searched: Int[Array, "batch beam positions"]


def beam_search(
    model: Transformer,
    source: Int[Array, "batch length"],
    config: DecodeConfig,
    allowed: Bool[Array, " vocabulary"],
    threshold: Float[Array, ""] | float,
    kernels: Kernels | None = None,
) -> tuple[Hypotheses, Int[Array, "batch length"] | None]:
    """The answers of `search`, and the source's depths."""
    found = search(model, source, config, allowed, threshold, kernels)
    return found.best, found.source_depths


def search(
    model: Transformer,
    source: Int[Array, "batch length"],
    config: DecodeConfig,
    allowed: Bool[Array, " vocabulary"],
    threshold: Float[Array, ""] | float,
    kernels: Kernels | None = None,
    seeds: Int[Array, " batch"] | None = None,
    may_go_on: bool = False,
) -> Found:
    """Each row's answer with the highest `log p / length ** penalty`.

    Each position takes the `beam` likeliest continuations, and those that end leave the beam.
    A row stops once nothing open can beat its best answer, so rows do not affect one another.

    With a temperature, each position draws one continuation by the row's seed. The end token that
    comes at the limit costs nothing if it is not `allowed`, or if the text `may_go_on` past it.

    A lone decoder first reads the source in one pass. Its answer's `depths` begin with those
    positions, and there are no others for the source.
    """
    batch, beam, end = len(source), config.hypotheses, model.symbols.end
    assert end is not None
    positions, nbest = longest_answer(config, source.shape[1]), config.nbest or 1
    lengths = (source != PADDING).sum(1)
    limit = jnp.minimum(answer_limits(model.config, config, lengths), positions)
    kernels = kernels or select_kernels(model.config.kernels)
    on_device = kernels(source != PADDING).skips_on_device
    model = cast_hidden_matrices(model) if on_device else model
    if "encoder" in model.config.stacks:
        encoded = model.encode(source, threshold=threshold, kernels=kernels)
        decoder = CachedDecoder(model.decoder, encoded, beam, kernels)
        first, given = jnp.full(batch, model.symbols.start), jnp.zeros(batch, int)
        cache, read = decoder.empty_cache(positions), jnp.zeros((batch, 0), int)
    else:
        encoded, decoder = None, CachedDecoder(model.decoder, None, batch * beam, kernels)
        given = jnp.maximum(lengths - 1, 0)  # The last token of the source is the first input.
        first, positions = _take(source, given[:, None])[:, 0], positions + source.shape[1] - 1
        before = jnp.arange(source.shape[1])[None] < given[:, None]
        cache, read = decoder.prefill(model.embed(source), before, positions, threshold)
    output_layer = model.output_layer()

    def penalised(log_probability: Array, length: Array) -> Array:
        return log_probability / length.astype(float) ** config.length_penalty

    def possible(logits: Float[Array, "rows choices"], must_end: Bool[Array, " rows"]) -> Array:
        log_p, is_end = jax.nn.log_softmax(logits), (jnp.arange(len(allowed)) == end)[None]
        forced = jnp.where(is_end, jnp.where(allowed[end] & (not may_go_on), log_p, 0), -jnp.inf)
        return jnp.where(must_end[:, None], forced, jnp.where(allowed[None], log_p, -jnp.inf))

    def likeliest(logits: Float[Array, "rows choices"], must_end: Bool[Array, " rows"]) -> Any:
        return list(jax.lax.top_k(possible(logits, must_end), min(beam, len(allowed))))

    def continuations(logits: Array, live: Live, written: Int[Array, " batch"]) -> Any:
        """For each hypothesis, the log-probabilities and tokens of those worth a look."""
        must_end = jnp.repeat(written >= limit, beam)[:, None]
        if not config.temperature:
            return live.map(likeliest, logits, must_end)
        assert seeds is not None
        log_p = live.map(possible, logits, must_end)[:, 0]
        drawn = sample(log_p, config, seeds, written)[:, None]
        return _take(log_p, drawn), drawn

    def advance(state: _Search) -> _Search:
        position = state.position
        written = position + 1 - given  # Tokens of the answer, with the one chosen now.
        waits = (written < 1)[:, None]  # Its prompt is longer than the shortest.
        is_live = ((state.open.log_probability > -jnp.inf) & ~waits).reshape(-1, 1)
        x = model.embed(state.last.reshape(-1, 1), start=position)
        step, live = decoder.extend(x, is_live, position, state.cache, threshold), kernels(is_live)
        log_p, options = continuations(output_layer(step.states, live), live, written)

        totals = state.open.log_probability[..., None] + log_p.reshape(batch, beam, -1)
        total, choice = jax.lax.top_k(totals.reshape(batch, -1), beam)
        last, parent = _take(options.reshape(batch, -1), choice), choice // totals.shape[2]
        total = jnp.where(waits, state.open.log_probability, total)
        last = jnp.where(waits, state.last, last)
        ends, depth = (last == end) & ~waits, step.depth.reshape(batch, beam)
        tokens = _take(state.open.tokens, parent).at[..., position].set(last)
        depths = _take(state.open.depths.at[..., position].add(depth), parent)
        grown = Hypotheses(tokens, depths, total)

        new_scores = jnp.where(ends, penalised(total, written[:, None]), -jnp.inf)
        scores, kept = jax.lax.top_k(jnp.hstack([state.scores, new_scores]), nbest)
        ended = jax.tree.map(lambda *x: _take(jnp.concatenate(x, 1), kept), state.ended, grown)

        # A log-probability only falls, so a score can rise only by growing to the limit.
        hopeful = ~ends & (penalised(total, limit[:, None]) > scores[:, -1:])
        still_open = grown._replace(log_probability=jnp.where(hopeful, total, -jnp.inf))
        cache = step.cache.reordered((parent + beam * jnp.arange(batch)[:, None]).ravel())
        cut_off = jnp.where(written == limit, state.open.log_probability.max(1), state.cut_off)
        searched = state.searched.at[..., position].add(depth)
        return _Search(position + 1, last, still_open, cache, ended, scores, cut_off, searched)

    def blank(places: int) -> Hypotheses:
        shape = (batch, places, positions)
        return Hypotheses(
            jnp.full(shape, PADDING), jnp.zeros(shape, int), jnp.full(shape[:2], -jnp.inf)
        )

    empty = blank(beam)
    first_open = empty._replace(
        depths=empty.depths.at[:, 0, : read.shape[1]].set(read),
        log_probability=empty.log_probability.at[:, 0].set(jnp.where(lengths > 0, 0, -jnp.inf)),
    )
    start = _Search(
        position=given.min(where=lengths > 0, initial=source.shape[1] - 1),
        last=jnp.broadcast_to(first[:, None], (batch, beam)).astype(int),
        open=first_open,
        cache=cache,
        ended=blank(nbest),
        scores=jnp.full((batch, nbest), -jnp.inf),
        cut_off=jnp.full(batch, -jnp.inf),
        searched=first_open.depths,
    )
    # Once nothing is open, further tokens change nothing and cost only their launches.
    at_once = TOKENS_PER_DECISION if on_device else 1
    found = jax.lax.while_loop(
        lambda state: kernels(state.open.log_probability > -jnp.inf).anyone(),
        lambda state: jax.lax.fori_loop(0, at_once, lambda _, state: advance(state), state),
        start,
    )
    ended = found.ended
    if encoded is None:
        answer = given[:, None, None] + jnp.arange(positions)[None, None]
        tokens = jnp.take_along_axis(ended.tokens, answer, axis=2, fill_value=PADDING)
        ended = ended._replace(tokens=tokens)
    best = jax.tree.map(lambda x: x[:, 0], ended)
    reached = (best.tokens != PADDING).sum(1) >= limit
    truncated = (lengths > 0) & (reached | (found.cut_off > best.log_probability))
    return Found(best, None if encoded is None else encoded.depth, truncated, found.searched, ended)


def _take(x: Array, index: Int[Array, "batch chosen"]) -> Array:
    """From each row of `x`, the entries that its row of `index` names."""
    return x[jnp.arange(len(x))[:, None], index]
