"""Beam search's account of each source's hypotheses. With a beam of 1 it is greedy, or samples."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sut.config import DecodeConfig
from sut.inference.next_tokens import Options, Rules
from sut.inference.stops import STOPPED
from sut.model import PADDING

BySlot = Int[Array, " batch"]


class Hypotheses(NamedTuple):
    tokens: Int[Array, "batch *beam positions"]  # With any end token, then padding.
    depths: Int[Array, "batch *beam positions"]  # The steps that went into each of those tokens.
    log_probability: Float[Array, " batch *beam"]  # −inf marks an empty place in the beam.

    @classmethod
    def blank(cls, *shape: int) -> Self:
        return cls(jnp.full(shape, PADDING), jnp.zeros(shape, int), jnp.full(shape[:-1], -jnp.inf))


class Outcome(NamedTuple):
    """What is kept of a search once it ends."""

    ended: Hypotheses  # The best so far, in order.
    cut_off: Float[Array, " batch"]  # The log-probability of the likeliest that was made to end.
    searched: Int[Array, "batch beam positions"]  # The steps run in each place of the beam.

    @classmethod
    def blank(cls, batch: int, config: DecodeConfig, positions: int) -> Self:
        ended = Hypotheses.blank(batch, config.nbest or 1, positions)
        searched = jnp.zeros((batch, config.hypotheses, positions), int)
        return cls(ended, jnp.full(batch, -jnp.inf), searched)


class Beams(NamedTuple):
    open: Hypotheses
    last: Int[Array, "batch beam"]  # The decoder's next input.
    stop_state: Int[Array, "batch beam"]  # How much of a stop string each has just written.
    outcome: Outcome
    scores: Float[Array, "batch nbest"]  # Of those that ended.

    @classmethod
    def started(
        cls,
        config: DecodeConfig,
        first: BySlot,
        stop_state: BySlot,
        depths: Int[Array, "batch positions"],
        is_real: Bool[Array, " batch"],
    ) -> Self:
        """With one empty hypothesis for each real source. `depths` are those of a prompt."""
        (batch, positions), beam = depths.shape, config.hypotheses
        is_open = is_real[:, None] & (jnp.arange(beam)[None] == 0)
        depths = jnp.where(is_open[..., None], depths[:, None], 0)
        hypotheses = Hypotheses(
            jnp.full_like(depths, PADDING), depths, jnp.where(is_open, 0, -jnp.inf)
        )
        outcome = Outcome.blank(batch, config, positions)._replace(searched=depths)
        last, stop_state = (x[:, None].repeat(beam, 1) for x in (first, stop_state))
        return cls(hypotheses, last, stop_state, outcome, outcome.ended.log_probability)

    @property
    def is_open(self) -> Bool[Array, "batch beam"]:
        return self.open.log_probability > -jnp.inf

    def grown(
        self,
        options: Options,
        depth: Int[Array, "batch beam"],
        position: BySlot,
        written: BySlot,
        limit: BySlot,
        rules: Rules,
        config: DecodeConfig,
        end: int,
    ) -> tuple[Self, Int[Array, "batch beam"]]:
        """One token longer, with each new hypothesis's parent.

        The `beam` likeliest continuations are taken, and those that end leave the beam. Hypotheses
        rank by `log p / length ** penalty`, and one stays open only if it could still be listed.
        """
        batch, beam = depth.shape
        totals = self.open.log_probability[..., None] + options[0].reshape(batch, beam, -1)
        totals = jnp.where(self.is_open[..., None], totals, -jnp.inf)
        total, choice = _best(totals.reshape(batch, -1), beam)
        last, parent = _take(options.tokens.reshape(batch, -1), choice), choice // totals.shape[2]
        ends, stop_state = last == end, self.stop_state
        if rules.stops is not None:
            stop_state = rules.stops[_take(stop_state, parent), last].astype(int)
            ends |= stop_state == STOPPED

        is_here = jnp.arange(self.open.tokens.shape[2])[None, None] == position[:, None, None]
        steps = jnp.where(is_here & self.is_open[..., None], depth[..., None], 0)
        tokens = jnp.where(is_here, last[..., None], _take(self.open.tokens, parent))
        grown = Hypotheses(tokens, _take(self.open.depths + steps, parent), total)

        def penalised(length: BySlot) -> Float[Array, "batch beam"]:
            return total / length[:, None].astype(float) ** config.length_penalty

        new_scores, old = jnp.where(ends, penalised(written), -jnp.inf), self.outcome
        scores, kept = _best(jnp.hstack([self.scores, new_scores]), self.scores.shape[1])
        ended = jax.tree.map(lambda *x: _take(jnp.concatenate(x, 1), kept), old.ended, grown)
        cut_off = jnp.where(written == limit, self.open.log_probability.max(1), old.cut_off)

        # A log-probability only falls, so a score can rise only by growing to the limit.
        hopeful = ~ends & (penalised(limit) > scores[:, -1:])
        still_open = grown._replace(log_probability=jnp.where(hopeful, total, -jnp.inf))
        outcome = Outcome(ended, cut_off, old.searched + steps)
        return type(self)(still_open, last, stop_state, outcome, scores), parent


def _best(x: Float[Array, "batch places"], count: int) -> tuple[Array, Array]:
    """`top_k`. Choosing one of one or of two takes no sort, and so fuses with its neighbours."""
    if x.shape[1] > 2 or count > 1:
        top, places = jax.lax.top_k(x, count)
        return top, places
    is_second = x[:, -1:] > x[:, :1]
    return jnp.where(is_second, x[:, -1:], x[:, :1]), is_second.astype(int)


def _take(x: Array, index: Int[Array, "batch chosen"]) -> Array:
    """From each row of `x`, the entries that its row of `index` names."""
    return x if x.shape[1] == 1 == index.shape[1] else x[jnp.arange(len(x))[:, None], index]
