"""One block: self-attention, cross-attention in a decoder, then feed-forward."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from flax import nnx
from jaxtyping import Array, Float

from sut.config import ExpertsConfig, ModelConfig
from sut.errors import UserError
from sut.kernels import Live
from sut.kernels.attended import Start
from sut.kernels.hashing import Seeds
from sut.model.attention.key_values import CacheView, KeyValues
from sut.model.attention.layer import AttentionSublayer
from sut.model.attention.patterns import Layer
from sut.model.dropout import Key, dropout, row_seeds, split
from sut.model.feed_forward import FeedForwardSublayer
from sut.model.gates import Gate
from sut.model.norms import make_norm
from sut.model.part import ModelPart
from sut.model.router import Routing
from sut.model.sublayer import routed_macs

States = Float[Array, "batch length width"]
Rows = Float[Array, "rows width"]
Change = Callable[..., tuple[States, Routing | None]]
SUBLAYERS = ("self_attention", "cross_attention", "feed_forward")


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
        self, sublayer: Change, h: States, live: Live, key: Key
    ) -> tuple[States, Routing | None]:
        sublayer_key, dropout_key = split(key, 2)
        change, routing = sublayer(self.enter(h, live), live=live, key=sublayer_key)
        seeds = row_seeds(dropout_key, self.dropout, h.shape[:2])
        return live.map(self._add, change, h, seeds), routing

    def gated(
        self, sublayer: Change, h: States, live: Live, key: Key, *, gate: Gate, old: States
    ) -> tuple[States, Routing | None]:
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


class Block(ModelPart):
    """A subclass may add weights in `setup`, and give another `forward` or `kv_input`."""

    kind = "block"
    needs = ("setup|forward|kv_input",)

    def __init__(
        self, config: ModelConfig, *, causal: bool = False, cross: bool = False, rngs: nnx.Rngs
    ) -> None:
        self.config, self.settings = config, config.settings_of(type(self))

        def sublayer(section: ExpertsConfig, **options: Any) -> Any:
            options |= {"dropout": config.dropout, "dtype": config.dtype, "rngs": rngs}
            return section.part("sublayer")(config.width, section, **options)

        self.self_attention: AttentionSublayer = sublayer(config.attention, causal=causal)
        self.cross_attention = sublayer(config.attention, relative=False) if cross else None
        self.feed_forward: FeedForwardSublayer = sublayer(config.feed_forward)
        names = [name for name in SUBLAYERS if cross or name != "cross_attention"]
        self.residuals = nnx.Dict({name: Residual(config, rngs=rngs) for name in names})
        self.gate = Gate.chosen(config, "gate", rngs)
        self.setup(rngs)

    def forward(
        self, h: States, sublayers: Mapping[str, Callable[[States], States]], live: Live, key: Key
    ) -> States:
        """Each of `sublayers` gives the new state, with its norms, dropout and residual sum."""
        for sublayer in sublayers.values():
            h = sublayer(h)
        return h

    def kv_input(self, s: States, live: Live) -> States:
        """What self-attention makes its keys and values from."""
        return self.residuals["self_attention"].enter(s, live)

    def macs(self) -> int:
        """Of the weights that a subclass adds."""
        top_k = self.config.feed_forward.top_k
        return routed_macs(self, top_k, without=(*SUBLAYERS, "residuals", "gate"))

    def project_kv(self, s: States, live: Live, old: KeyValues | None = None) -> KeyValues:
        """The self-attention keys and values of the live tokens of `s`."""
        return self.self_attention.project_kv(self.kv_input(s, live), live, old)

    def new_kv(self, s: States, live: Live, start: Start) -> KeyValues:
        """The same for a KV cache, which takes only those of live tokens."""
        return self.self_attention.new_kv(self.kv_input(s, live), live, start)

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
        start: Start = 0,
        layer: Layer = 0,
        residual: States | None = None,
    ) -> tuple[States, dict[str, Routing]]:
        """The new state of live tokens, and what each router did. Other rows are meaningless.

        A closed gate gives `residual`, which is `h` unless it is given.
        """
        if self.cross_attention is not None and source is None:
            raise ValueError("a block with cross-attention needs the keys and values of its source")
        inputs: dict[str, dict[str, Any]] = {
            "self_attention": {"memory": own, "start": start, "layer": layer},
            "cross_attention": {"memory": source},
            "feed_forward": {},
        }
        routers, old = {}, h if residual is None else residual

        def run(name: str, key: Key, h: States) -> States:
            add: Callable[..., tuple[States, Routing | None]] = self.residuals[name]
            if self.gate and name == "feed_forward":
                add = partial(self.residuals[name].gated, gate=self.gate, old=old)
            h, routing = add(partial(self._change, name, **inputs[name]), h, live, key)
            if routing and routing.usage is not None:
                routers[name] = routing
            return h

        names = [name for name in SUBLAYERS if name in self.residuals]
        *keys, own_key = split(key, len(names) + 1)
        sublayers = {name: partial(run, name, key) for name, key in zip(names, keys, strict=True)}
        return self.checked("forward", self.forward(h, sublayers, live, own_key), h), routers

    def _change(self, name: str, x: States, **inputs: Any) -> tuple[States, Routing | None]:
        sublayer = getattr(self, name)
        found = sublayer(x, **inputs)
        if not isinstance(found, tuple):
            raise UserError(
                f"{type(sublayer).__name__} must give a pair: its output, and its routing or None."
            )
        return sublayer.checked("__call__", found[0], x), found[1]
