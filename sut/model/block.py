"""One block: self-attention, cross-attention in a decoder, then feed-forward."""

from collections.abc import Callable
from functools import partial
from typing import Any

from flax import nnx
from jaxtyping import Array, Float, Int

from sut.config import ModelConfig
from sut.kernels import Live
from sut.kernels.hashing import Seeds
from sut.model.attention.key_values import CacheView, KeyValues
from sut.model.attention.layer import Attention
from sut.model.attention.patterns import Layer
from sut.model.dropout import Key, dropout, row_seeds, split
from sut.model.feed_forward import FeedForward
from sut.model.gates import Gate
from sut.model.norms import make_norm
from sut.model.router import Routing

States = Float[Array, "batch length width"]
Rows = Float[Array, "rows width"]
Sublayer = Callable[..., tuple[States, Routing]]


class Residual(nnx.Module):
    """Post-norm is `norm(h + f(h))`, pre-norm `h + f(norm(h))`, and a sandwich norms `f` too."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.pre_norm = config.norm != "post"
        self.dropout, self.dtype = config.dropout, config.dtype
        self.norm = make_norm(config, rngs)
        self.output_norm = make_norm(config, rngs) if config.norm == "sandwich" else None

    def enter(self, h: States, live: Live) -> States:
        return live.map(self._sublayer_input, h) if self.pre_norm else h

    def __call__(
        self, sublayer: Sublayer, h: States, live: Live, key: Key
    ) -> tuple[States, Routing]:
        sublayer_key, dropout_key = split(key, 2)
        change, routing = sublayer(self.enter(h, live), live=live, key=sublayer_key)
        seeds = row_seeds(dropout_key, self.dropout, h.shape[:2])
        return live.map(self._add, change, h, seeds), routing

    def gated(
        self, sublayer: Sublayer, h: States, live: Live, key: Key, *, gate: Gate, old: States
    ) -> tuple[States, Routing]:
        """With a gate that mixes in `old`. Under post-norm, the gate replaces the residual sum."""
        (sublayer_key, dropout_key), x = split(key, 2), self.enter(h, live)
        change, routing = sublayer(x, live=live, key=sublayer_key)
        seeds = row_seeds(dropout_key, self.dropout, h.shape[:2])
        new = live.map(self._add, change, h if self.pre_norm else None, seeds)
        return gate(old, new, x, live), routing

    def _add(self, change: Rows, h: Rows | None, seeds: Seeds | None) -> Rows:
        change = change.astype(float if h is None else h.dtype)
        if self.output_norm:
            change = self.output_norm(change)
        change = dropout(change, self.dropout, seeds)
        h = change if h is None else h + change
        return h if self.pre_norm else self._normed(h)

    def _sublayer_input(self, h: Rows) -> Rows:
        """Normed and cast in one function, which saves a pass over memory."""
        return self._normed(h).astype(self.dtype)

    def _normed(self, h: Rows) -> Rows:
        return self.norm.checked("__call__", self.norm(h), h)


class Block(nnx.Module):
    def __init__(
        self, config: ModelConfig, *, causal: bool = False, cross: bool = False, rngs: nnx.Rngs
    ) -> None:
        options: dict[str, Any] = {"dropout": config.dropout, "dtype": config.dtype, "rngs": rngs}
        attention = partial(Attention, config.width, config.attention, **options)
        self.self_attention = attention(causal=causal)
        self.cross_attention = attention(relative=False) if cross else None
        self.feed_forward = FeedForward(config.width, config.feed_forward, **options)
        names = ["self_attention", "cross_attention", "feed_forward"]
        if not cross:
            names.remove("cross_attention")
        self.residuals = nnx.Dict({name: Residual(config, rngs=rngs) for name in names})
        self.gate = Gate.chosen(config, "gate", rngs)

    def project_kv(
        self, s: States, live: Live, old: KeyValues | None = None, start: Int[Array, ""] | int = 0
    ) -> KeyValues:
        """The self-attention keys and values of the live tokens of `s`."""
        x = self.residuals["self_attention"].enter(s, live)
        return self.self_attention.project_kv(x, live, old, start)

    def project_source_kv(self, states: States, live: Live) -> KeyValues | None:
        """The cross-attention keys and values of an encoder's output, which takes no norm."""
        if self.cross_attention is None:
            return None
        return self.cross_attention.project_kv(states, live)

    def __call__(
        self,
        h: States,
        own: KeyValues | CacheView,
        source: KeyValues | CacheView | None,
        live: Live,
        key: Key = None,
        start: Int[Array, ""] | int = 0,
        layer: Layer = 0,
        residual: States | None = None,
    ) -> tuple[States, dict[str, Routing]]:
        """The new state of live tokens, and what each router did. Other rows are meaningless.

        A closed gate gives `residual`, which is `h` unless it is given.
        """
        sublayers: dict[str, Sublayer] = {
            "self_attention": partial(self.self_attention, memory=own, start=start, layer=layer)
        }
        if self.cross_attention is not None:
            if source is None:
                raise ValueError(
                    "a block with cross-attention needs the keys and values of its source"
                )
            sublayers["cross_attention"] = partial(self.cross_attention, memory=source)
        sublayers["feed_forward"] = self.feed_forward

        routers, old = {}, h if residual is None else residual
        for name, part in zip(sublayers, split(key, len(sublayers)), strict=True):
            run: Callable[..., tuple[States, Routing]] = self.residuals[name]
            if self.gate and name == "feed_forward":
                run = partial(self.residuals[name].gated, gate=self.gate, old=old)
            h, routing = run(sublayers[name], h, live, part)
            if routing.usage is not None:
                routers[name] = routing
        return h, routers
