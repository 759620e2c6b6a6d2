"""The router: `p = softmax(tanh(x A + a) R)`, whose `k` largest entries become the gates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from sut.config import ExpertsConfig
from sut.kernels import Live
from sut.model.dropout import Key, dropout, row_keys, split
from sut.model.experts import dense


class Usage(NamedTuple):
    """Sums over live tokens, so that steps, batches and devices pool by adding."""

    tokens: Float[Array, "*steps"]
    probability: Float[Array, "*steps experts"]
    entropy: Float[Array, "*steps"]
    load: Float[Array, "*steps experts"]  # How many tokens chose each expert.


class Routing(NamedTuple):
    """With a single expert there is no choice, and `chosen` and `usage` are None."""

    chosen: Int[Array, "batch length k"] | None
    gates: Float[Array, "batch length k"]
    usage: Usage | None


class Router(nnx.Module):
    def __init__(
        self, width: int, config: ExpertsConfig, *, dropout: float = 0.0, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        self.dropout = dropout
        if config.experts > 1:
            self.hidden = nnx.Linear(width, width, rngs=rngs)
            self.out = nnx.Linear(width, config.experts, use_bias=False, rngs=rngs)

    @jax.named_scope("router")
    def __call__(
        self, x: Float[Array, "batch length width"], live: Live, key: Key = None
    ) -> Routing:
        tokens = x.shape[:2]
        if self.config.experts == 1:
            return Routing(None, jnp.ones((*tokens, 1)), None)
        dropout_key, sample_key = split(key, 2)
        noise = None
        if self.config.sample_last and sample_key is not None:
            noise = jax.random.gumbel(sample_key, (*tokens, self.config.experts))
        keys = row_keys(dropout_key, self.dropout, tokens)
        chosen, gates, usage = live.map(self._route, dense(self.hidden, x, live), keys, noise)
        return Routing(chosen, gates, jax.tree.map(lambda u: u.sum((0, 1)), usage))

    def _route(
        self,
        hidden: Float[Array, "rows width"],
        keys: Key,
        noise: Float[Array, "rows experts"] | None,
    ) -> tuple[Int[Array, "rows k"], Float[Array, "rows k"], Usage]:
        hidden = dropout(jnp.tanh(hidden), self.dropout, keys)
        log_p = jax.nn.log_softmax(self.out(hidden))
        chosen = _choose(jax.lax.stop_gradient(log_p), self.config.top_k, noise)
        is_chosen = jax.nn.one_hot(chosen, self.config.experts)
        p = jnp.exp(log_p)
        top = (is_chosen * p[:, None]).sum(-1)
        gates = top / (top.sum(-1, keepdims=True) + 1e-6)  # As in the authors' layers.
        return (
            chosen,
            gates,
            Usage(jnp.ones(len(p)), p, -(p * log_p).sum(-1), is_chosen.sum(1)),
        )


def _choose(
    log_p: Float[Array, "rows experts"], k: int, noise: Float[Array, "rows experts"] | None
) -> Int[Array, "rows k"]:
    """The `k` likeliest experts. With Gumbel noise, the last is drawn from the rest by `p`."""
    if noise is None:
        return jax.lax.top_k(log_p, k)[1]
    sure = jax.lax.top_k(log_p, k)[1][:, :-1]
    taken = jax.nn.one_hot(sure, log_p.shape[1], dtype=bool).any(1)
    drawn = jnp.where(taken, -jnp.inf, log_p + noise).argmax(-1, keepdims=True)
    return jnp.concatenate([sure, drawn], axis=1)
