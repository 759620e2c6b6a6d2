"""Beam search. With a beam of 1 it is greedy."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sut.config import DecodeConfig
from sut.kernels import Kernels
from sut.kernels.interface import select_rows
from sut.model import PADDING, Transformer
from sut.model.cached import Cache, CachedDecoder


class Hypotheses(NamedTuple):
    tokens: Int[Array, "batch *beam positions"]  # With the end token, then padding.
    depths: Int[Array, "batch *beam positions"]  # The steps that went into each of those tokens.
    log_probability: Float[Array, " batch *beam"]  # −inf marks an empty place in the beam.


class _Search(NamedTuple):
    position: Int[Array, ""]
    last: Int[Array, "batch beam"]
    open: Hypotheses
    cache: Cache
    best: Hypotheses
    best_score: Float[Array, " batch"]


def beam_search(
    model: Transformer,
    source: Int[Array, "batch length"],
    config: DecodeConfig,
    allowed: Bool[Array, " vocabulary"],
    threshold: Float[Array, ""] | float,
    kernels: Kernels | None = None,
) -> tuple[Hypotheses, Int[Array, "batch length"] | None]:
    """Each row's answer with the highest `log p / length ** penalty`, and the source's depths.

    Each position takes the `beam` likeliest continuations, and those that end leave the beam.
    A row stops once nothing open can beat its best answer, so rows do not affect one another.

    A lone decoder is first fed the source. Its answer's `depths` begin with those positions, and
    there are no others for the source.
    """
    batch, beam, end = len(source), config.beam, model.symbols.end
    assert end is not None
    positions = int(config.length_ratio * source.shape[1]) + config.length_extra
    lengths = (source != PADDING).sum(1)
    limit = jnp.minimum(
        (config.length_ratio * lengths).astype(int) + config.length_extra, positions
    )
    if "encoder" in model.config.stacks:
        encoded = model.encode(source, threshold=threshold, kernels=kernels)
        decoder = CachedDecoder(model.decoder, encoded, beam, kernels)
        first, given = jnp.full((batch, 1), model.symbols.start), jnp.zeros(batch, int)
    else:
        encoded, decoder = None, CachedDecoder(model.decoder, None, batch * beam, kernels)
        first, given = source[:, :1], jnp.maximum(lengths - 1, 0)
        positions += source.shape[1] - 1
    if most := model.config.attention.most_tokens:
        limit = jnp.minimum(limit, most - given)
    output_layer = model.output_layer()

    def penalised(log_probability: Array, length: Array) -> Array:
        return log_probability / length.astype(float) ** config.length_penalty

    def likeliest(logits: Float[Array, "rows choices"], must_end: Bool[Array, " rows"]) -> Any:
        log_p = jax.nn.log_softmax(logits)
        is_end = jnp.arange(len(allowed)) == end
        log_p = jnp.where(
            jnp.where(must_end[:, None], is_end[None], allowed[None]), log_p, -jnp.inf
        )
        return list(jax.lax.top_k(log_p, min(beam, len(allowed))))

    def advance(state: _Search) -> _Search:
        position, is_open = state.position, state.open.log_probability > -jnp.inf
        x = model.embed(state.last.reshape(-1, 1), start=position)
        step = decoder.extend(x, is_open.reshape(-1, 1), position, state.cache, threshold)
        written = position + 1 - given  # Tokens of the answer, with the one chosen now.
        must_end, fed = jnp.repeat(written >= limit, beam)[:, None], (written < 1)[:, None]
        live = decoder.kernels((is_open & ~fed).reshape(-1, 1))
        log_p, options = live.map(likeliest, output_layer(step.states, live), must_end)

        totals = state.open.log_probability[..., None] + log_p.reshape(batch, beam, -1)
        total, choice = jax.lax.top_k(totals.reshape(batch, -1), beam)
        last, parent = _take(options.reshape(batch, -1), choice), choice // totals.shape[2]
        if encoded is None:
            total = jnp.where(fed, state.open.log_probability, total)
            last = jnp.where(fed, source.at[:, position + 1].get(mode="clip")[:, None], last)
        ends = (last == end) & ~fed
        depths = state.open.depths.at[..., position].set(step.depth.reshape(batch, beam))
        tokens = _take(state.open.tokens, parent).at[..., position].set(last)
        grown = Hypotheses(tokens, _take(depths, parent), total)

        scores = jnp.where(ends, penalised(total, written[:, None]), -jnp.inf)
        finished = jax.tree.map(lambda x: _take(x, scores.argmax(1, keepdims=True))[:, 0], grown)
        better = scores.max(1) > state.best_score
        best = select_rows(better, finished, state.best)
        best_score = jnp.maximum(scores.max(1), state.best_score)

        # A log-probability only falls, so a score can rise only by growing to the limit.
        hopeful = ~ends & (penalised(total, limit[:, None]) > best_score[:, None])
        still_open = grown._replace(log_probability=jnp.where(hopeful, total, -jnp.inf))
        cache = step.cache.reordered((parent + beam * jnp.arange(batch)[:, None]).ravel())
        return _Search(position + 1, last, still_open, cache, best, best_score)

    is_first = (jnp.arange(beam) == 0)[None] & (lengths > 0)[:, None]
    shape = (batch, beam, positions)
    empty = Hypotheses(
        jnp.full(shape, PADDING), jnp.zeros(shape, int), jnp.where(is_first, 0.0, -jnp.inf)
    )
    start = _Search(
        position=jnp.zeros((), int),
        last=jnp.broadcast_to(first, (batch, beam)).astype(int),
        open=empty,
        cache=decoder.empty_cache(positions),
        best=jax.tree.map(lambda x: x[:, 0], empty),
        best_score=jnp.full(batch, -jnp.inf),
    )
    found = jax.lax.while_loop(
        lambda state: decoder.kernels(state.open.log_probability > -jnp.inf).anyone(),
        advance,
        start,
    )
    if encoded is not None:
        return found.best, encoded.depth
    answer = given[:, None] + jnp.arange(positions)[None]
    tokens = jnp.take_along_axis(found.best.tokens, answer, axis=1, fill_value=PADDING)
    return found.best._replace(tokens=tokens), None


def _take(x: Array, index: Int[Array, "batch chosen"]) -> Array:
    """From each row of `x`, the entries that its row of `index` names."""
    return x[jnp.arange(len(x))[:, None], index]
