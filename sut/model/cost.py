"""Multiply-accumulates (MACs) of the matrix products that an input needs."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jaxtyping import Array, Int, Real

from sut.config import AttentionConfig, ModelConfig
from sut.config.registry import generation
from sut.model import Block, HaltingLoop, VocabSpec
from sut.model.adapters import make_adapters
from sut.model.attention.positions import PositionScheme
from sut.model.halting.step_count import step_limits
from sut.model.pairs import PairEncoder, Sides
from sut.model.part import matrix_macs
from sut.model.step_inputs import Injection
from sut.model.sublayer import Sublayer

# The steps that each token took, and 0 at padding. A decoder's may be those of a whole beam.
Depths = Int[np.ndarray, "batch *beam length"]
# The same in a type that large counts fit: 64-bit integers, or floats within a compiled program.
_WideDepths = Real[np.ndarray | Array, "batch *beam length"]


class _Parts(NamedTuple):
    """The MACs for one token that each replaceable part reports."""

    attention_router: int
    feed_forward_router: int
    attention: int
    keys_and_values: int
    feed_forward: int
    block: int
    halting: int
    norm: int
    positions: PositionScheme
    adapters: Counter[str]
    gate: int
    injection: int
    pair_encoder: int


def count_macs(config: ModelConfig, symbols: VocabSpec, depths: dict[str, Depths]) -> int:
    """For a batch with these depths in its "encoder", its "decoder" or both."""
    return sum(macs_by_component(config, symbols, depths).values())


def macs_by_component(
    config: ModelConfig, symbols: VocabSpec, depths: dict[str, Depths]
) -> dict[str, int]:
    wide = {name: depth.astype(np.int64) for name, depth in depths.items()}
    return {name: int(macs) for name, macs in components(config, symbols, wide).items()}


def by_sequence(
    config: ModelConfig,
    symbols: VocabSpec,
    depths: dict[str, Any],
    source: Int[np.ndarray | Array, "batch length"],
) -> dict[str, Any]:
    """With a row for each input of a pair, if the encoder takes them apart. Counts need that."""
    if config.pair_encoder == "joint":
        return depths
    return {"encoder": Sides.of(source, symbols.separator).apart(depths["encoder"])}


def without_halting(config: ModelConfig, depths: dict[str, Depths]) -> dict[str, Depths]:
    return {
        name: np.where(depth > 0, step_limits(config, depth > 0, config.stacks[name]), 0)
        for name, depth in depths.items()
    }


def without_sparsity(config: ModelConfig) -> ModelConfig:
    """The same weights, with every token taking every expert."""
    layers = {"attention": config.attention, "feed_forward": config.feed_forward}
    return config.model_copy(
        update={name: x.model_copy(update={"top_k": x.experts}) for name, x in layers.items()}
    )


def components(
    config: ModelConfig, symbols: VocabSpec, depths: Mapping[str, _WideDepths]
) -> dict[str, Any]:
    """Works on NumPy arrays and on traced ones."""
    width, attention = config.width, config.attention
    inner, parts = attention.heads * attention.head_dim, _parts(config, generation())
    lengths = {name: _lengths(depth) for name, depth in depths.items()}
    depths = {name: depth.reshape(len(depth), -1) for name, depth in depths.items()}
    zero: Any = 0
    steps = passes = queries = projections = scores = positions = tokens = injected = adapted = zero
    ends, adapters = config.prelude + config.coda, parts.adapters
    for name, depth in depths.items():
        length = lengths[name]
        blocks = depth * config.group + (depth > 0) * ends
        steps += depth.sum()
        tokens += (depth > 0).sum(dtype=length.dtype)
        passes += blocks.sum()
        queries += blocks.sum()
        scores += _self_attention(attention, blocks, length, config.stacks[name])
        positions += (blocks.sum(1) * parts.positions.macs_for(length)).sum()
        # A halted token is projected once more, unless its whole sequence has halted.
        early = (depth > 0) & (depth < depth.max(1, keepdims=True))
        projections += (blocks + early * config.group).sum()
        # After the first step, into `h` and into `s`, which are one in an untied model.
        injected += ((depth - (depth > 0)) * (1 + config.tied) + early).sum()
        adapted += depth.sum() * adapters["token"] + (depth + early).sum() * adapters["kv"]
        if name == "decoder" and "encoder" in depths:
            queries += blocks.sum()
            scores += (blocks.sum(1) * 2 * lengths["encoder"]).sum()
            readings = 1 if config.tied and not config.adapter_rank else config.steps
            projections += lengths["encoder"].sum() * (ends + config.group * readings)
            adapted += depth.sum() * adapters["cross_token"]
            adapted += lengths["encoder"].sum() * readings * adapters["cross_kv"]
    pairs = zero
    if "decoder" in depths:
        outputs = (depths["decoder"] > 0).sum(dtype=lengths["decoder"].dtype) * symbols.size
    else:
        answers = lengths["encoder"].clip(0, None if config.layout == "tagger" else 1)
        if config.pair_encoder != "joint":
            answers = pairs = (answers.sum() + 1) // 2
        outputs = answers.sum() * (symbols.classes or symbols.size)
    norms = (queries + passes) * (1 + (config.norm == "sandwich"))
    norms += (config.norm != "post") * (tokens + passes)
    optional = {
        "adapters": (adapted, config.group if config.adapter_rank else 0),
        "blocks": (passes, parts.block),
        "norms": (norms, parts.norm),
        "gates": (passes, parts.gate),
        "injection": (injected, parts.injection),
        "pair_encoder": (pairs, parts.pair_encoder),
    }
    features = passes * parts.positions.macs_of_features()
    return {
        "attention_experts": queries * parts.attention,
        "feed_forward_experts": passes * parts.feed_forward,
        "keys_and_values": projections * parts.keys_and_values,
        "attention_scores": (scores * inner + positions) * attention.top_k + features,
        "routers": queries * parts.attention_router + passes * parts.feed_forward_router,
        "halting_head": steps * parts.halting,
        "output_layer": outputs * width,
    } | {name: uses * each for name, (uses, each) in optional.items() if each}


@lru_cache(maxsize=32)
def _parts(config: ModelConfig, _generation: int) -> _Parts:
    """`generation` is a cache key, which changes whenever a part is registered."""

    def build() -> tuple[Block, HaltingLoop, Injection | None, PairEncoder | None]:
        rngs = nnx.Rngs(0)
        return (
            config.part("block")(config, rngs=rngs),
            HaltingLoop.of(config, rngs),
            Injection.chosen(config, "injection", rngs),
            PairEncoder.chosen(config, "pair_encoder", rngs),
        )

    block, loop, injection, pair_encoder = nnx.eval_shape(build)
    attention, feed_forward = block.self_attention, block.feed_forward
    assert attention.positions is not None
    return _Parts(
        _router_macs(attention),
        _router_macs(feed_forward),
        attention.macs() - attention.kv_macs(),
        attention.kv_macs(),
        feed_forward.macs(),
        block.macs(),
        matrix_macs(loop.head) + loop.rule.macs(),
        block.residuals["feed_forward"].norm.macs(),
        attention.positions,
        _adapter_macs(config) if config.adapter_rank else Counter(),
        *(part.macs() if part else 0 for part in (block.gate, injection, pair_encoder)),
    )


def _adapter_macs(config: ModelConfig) -> Counter[str]:
    """For one token in one block. Keys and values, and cross-attention, take other tokens."""

    def build() -> nnx.Dict:
        block = config.part("block")(config, cross=True, rngs=nnx.Rngs(0))
        return make_adapters(block, 1, config.adapter_rank, nnx.Rngs(0))

    macs: Counter[str] = Counter()
    for name, adapter in nnx.eval_shape(build).items():
        sublayer, _, rest = name.partition(".")
        is_attention = sublayer.endswith("_attention")
        use = "kv" if is_attention and rest.startswith(("key.", "value.")) else "token"
        top_k = (config.attention if is_attention else config.feed_forward).top_k
        macs[f"cross_{use}" if sublayer == "cross_attention" else use] += adapter.macs(top_k)
    return macs


def _router_macs(sublayer: Sublayer) -> int:
    router = getattr(sublayer, "router", None)
    return router.macs() if router and sublayer.config.experts > 1 else 0


def _lengths(depth: _WideDepths) -> Any:
    """The length of each sequence's longest hypothesis."""
    reached = (depth > 0).any(1) if depth.ndim == 3 else depth > 0
    return reached.sum(1, dtype=depth.dtype)


def _self_attention(config: AttentionConfig, blocks: Any, length: Any, causal: bool) -> Any:
    """The keys and values that the tokens meet in all their `blocks`."""
    has_relay = config.pattern == "star" and not causal
    seen = length.clip(0, config.reach and config.reach * (1 if causal else 2) + 1 + has_relay)
    total = (blocks.sum(1) * 2 * seen).sum()
    if has_relay:
        is_relay = np.arange(1, blocks.shape[1] + 1)[None] == length[:, None]
        total += ((blocks * is_relay).sum(1) * 2 * (length - seen)).sum()
    return total
