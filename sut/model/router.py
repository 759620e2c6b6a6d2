"""Routers: each token's `k` experts, and their gates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from sut.config import ExpertsConfig
from sut.kernels import Live
from sut.kernels.hashing import Seeds
from sut.model.dropout import Key, dropout, row_seeds, split
from sut.model.experts import dense
from sut.model.parameters import linear
from sut.model.part import ModelPart

Logits = Float[Array, "rows experts"]
Chosen = Int[Array, "rows k"]
Gates = Float[Array, "rows k"]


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


class TopKRouter(ModelPart):
    """Takes the `k` experts with the largest logits. A subclass gives `setup` and `logits`."""

    kind = "router"
    needs = ("logits",)

    def __init__(
        self,
        width: int,
        config: ExpertsConfig,
        *,
        dropout: float = 0.0,
        dtype: str = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        self.width, self.config, self.dropout, self.dtype = width, config, dropout, dtype
        self.settings = config.settings_of(type(self))
        if config.experts > 1:
            self.setup(rngs)
            if config.selection_bias:
                self.selection_bias = nnx.Variable(jnp.zeros(config.experts))

    def features(self, x: Float[Array, "batch length width"], live: Live, key: Key) -> PyTree:
        """The input of `logits`. Unlike `logits`, it sees whole sequences and the dropout key."""
        return x

    def logits(self, x: Any) -> Logits:
        """Each expert's logit. Rows are live tokens, each independent."""
        raise NotImplementedError

    def gates(self, logits: Logits, chosen: Chosen) -> Gates:
        """The softmax's chosen entries, rescaled to sum to 1."""
        top = pick(jnp.exp(jax.nn.log_softmax(logits)), chosen)
        return top / (top.sum(-1, keepdims=True) + 1e-6)  # As in the authors' layers.

    def rebalance(self, usage: Usage, rate: float) -> None:
        """`b ← b + rate · sign(mean load − load)` (Wang et al., 2024)."""
        if self.config.selection_bias:
            load = usage.load.sum(0)
            self.selection_bias[...] += rate * jnp.sign(load.sum() - len(load) * load)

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
        features = self.features(x, live, dropout_key)
        (chosen, gates), usage = live.map_and_sum(self._route, features, noise)
        return Routing(chosen, gates, usage)

    def _route(self, features: PyTree, noise: Logits | None) -> tuple[tuple[Chosen, Gates], Usage]:
        shape = (len(jax.tree.leaves(features)[0]), self.config.experts)
        logits = self.checked("logits", self.logits(features), jax.ShapeDtypeStruct(shape, float))
        logits = logits.astype(float)
        log_p = jax.nn.log_softmax(logits)
        # The bias sways only the choice. The gates never see it.
        scores = log_p + self.selection_bias[...][None] if self.config.selection_bias else log_p
        chosen = _choose(jax.lax.stop_gradient(scores), self.config.top_k, noise)
        p, load = jnp.exp(log_p), jax.nn.one_hot(chosen, self.config.experts).sum(1)
        usage = Usage(jnp.ones(len(p)), p, -(p * log_p).sum(-1), load)
        return (chosen, self.checked("gates", self.gates(logits, chosen), chosen)), usage


class LinearRouter(TopKRouter):
    """`p = softmax(x R)` (Shazeer et al., 2017)."""

    def setup(self, rngs: nnx.Rngs) -> None:
        self.out = linear(self.width, self.config.experts, role="logits", use_bias=False, rngs=rngs)

    def logits(self, x: Float[Array, "rows width"]) -> Logits:
        factors = (factor.astype(self.dtype) for factor in (x, self.out.kernel[...]))
        return jnp.dot(*factors, preferred_element_type=float)


class Router(LinearRouter):
    """The paper's: `p = softmax(tanh(x A + a) R)`."""

    def setup(self, rngs: nnx.Rngs) -> None:
        self.hidden = linear(self.width, self.width, dtype=self.dtype, rngs=rngs)
        super().setup(rngs)

    def features(self, x: Float[Array, "batch length width"], live: Live, key: Key) -> PyTree:
        return dense(self.hidden, x, live), row_seeds(key, self.dropout, x.shape[:2])

    def logits(self, x: tuple[Float[Array, "rows width"], Seeds | None]) -> Logits:  # type: ignore[override]
        hidden, seeds = x
        return super().logits(dropout(jnp.tanh(hidden.astype(float)), self.dropout, seeds))


class SigmoidRouter(LinearRouter):
    """`g = sigmoid(x R)`, not rescaled, so experts do not compete (MoEUT: Csordás et al., 2024).

    As there, the balance loss takes the softmax of the same logits.
    """

    def gates(self, logits: Logits, chosen: Chosen) -> Gates:
        return jax.nn.sigmoid(pick(logits, chosen))


def make_router(width: int, config: ExpertsConfig, **options: Any) -> TopKRouter:
    return config.part("router")(width, config, **options)


def pick(by_expert: Logits, chosen: Chosen) -> Gates:
    """The chosen entries of each row. Unlike a gather, this fuses with its neighbours."""
    return (jax.nn.one_hot(chosen, by_expert.shape[1]) * by_expert[:, None]).sum(-1)


def _choose(
    log_p: Float[Array, "rows experts"], k: int, noise: Float[Array, "rows experts"] | None
) -> Int[Array, "rows k"]:
    """The `k` likeliest experts. With Gumbel noise, the last is drawn from the rest by `p`."""
    likeliest = jax.lax.top_k(log_p, k)[1]
    if noise is None:
        return likeliest
    is_sure = jnp.arange(k)[None] < k - 1
    taken = jax.nn.one_hot(jnp.where(is_sure, likeliest, -1), log_p.shape[1], dtype=bool).any(1)
    drawn = jnp.where(taken, -jnp.inf, log_p + noise).argmax(-1, keepdims=True)
    return jnp.where(is_sure, likeliest, drawn)
