"""From a decoder's logits to the tokens that each hypothesis may take next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sut.config import DecodeConfig
from sut.inference.sampling import Logits, Sampling, draw, lowest_kept
from sut.kernels import Live

Mask = Bool[Array, " vocabulary"]


class Rules(NamedTuple):
    """What an answer may hold, and how it is chosen. Other values need no new program."""

    allowed: Mask
    sampling: Sampling | None = None
    # Whether the text goes on past the length limit, so that ending there costs nothing.
    may_go_on: Bool[Array, ""] | bool = False
    spaced: Mask | None = None  # What may come first, after a prompt that gave up a space.
    stops: Int[Array, "states vocabulary"] | None = None  # From `sut.inference.stops`.


class Options(NamedTuple):
    log_probability: Float[Array, "rows options"]  # −inf marks one that is ruled out.
    tokens: Int[Array, "rows options"]


class Turn(NamedTuple):
    """Where each row's answer stands."""

    written: Int[Array, " rows"]  # Its tokens, with the one that is chosen now.
    limit: Int[Array, " rows"]  # Of those tokens.
    needs_space: Bool[Array, " rows"]
    seed: Int[Array, " rows"]


def next_tokens(
    logits: Float[Array, "rows 1 vocabulary"],
    live: Live,
    turn: Turn,
    rules: Rules,
    config: DecodeConfig,
    end: int,
) -> Options:
    """The likeliest tokens, or one that is drawn. At the length limit there is only the end."""
    count, sampling = min(config.hypotheses, logits.shape[2]), rules.sampling
    usual = jnp.where(rules.allowed, 0.0, -jnp.inf)
    spaced = None if rules.spaced is None else jnp.where(rules.spaced, 0.0, -jnp.inf)

    def possible(logits: Logits, needs_space: Bool[Array, " rows"]) -> Logits:
        if spaced is None:
            return logits + usual[None]
        return logits + jnp.where(needs_space[:, None], spaced[None], usual[None])

    def choose(logits: Logits, turn: Turn, floor: Array | None) -> tuple[Array, ...]:
        highest = logits.max(1, keepdims=True)
        log_mass = highest + jnp.log(jnp.exp(logits - highest).sum(1, keepdims=True))
        logits = possible(logits, turn.needs_space)
        if sampling is None:
            return log_mass, *jax.lax.top_k(logits, count)
        drawn = draw(logits, floor, sampling.temperature, turn.seed, turn.written)
        return log_mass, jnp.zeros_like(log_mass), drawn[:, None]

    floor = sampling and lowest_kept(
        possible(logits[:, 0], turn.needs_space), sampling, config.top_k
    )
    found = live.map(choose, logits, *jax.tree.map(lambda x: x[:, None], (turn, floor)))
    log_mass, chosen, tokens = (x[:, 0] for x in found)
    if sampling:
        chosen = jnp.take_along_axis(logits[:, 0], tokens, axis=1, mode="clip")
    end_costs = rules.allowed[end] & ~jnp.asarray(rules.may_go_on)
    forced = jnp.where(end_costs, logits[:, :, end] - log_mass, 0)
    forced = jnp.where(jnp.arange(count)[None] == 0, forced, -jnp.inf)
    must_end = (turn.written >= turn.limit)[:, None]
    return Options(jnp.where(must_end, forced, chosen - log_mass), jnp.where(must_end, end, tokens))
