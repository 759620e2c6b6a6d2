"""What the doctor runs: each sublayer, the halting loop and cached decoding, one at a time.

A whole model is no good for this. A rounding error can change a token's experts or its depth, and
every later step would magnify that.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Int, PyTree

from sut.config import ModelConfig
from sut.kernels import Kernels
from sut.kernels.arrays import keep_rows
from sut.model import Block, HaltingHead, HaltingLoop, Stack, StackOutput, Step
from sut.model.block import States
from sut.model.decoding import CachedDecoder, DecoderState

SHORT_SOURCE = 13

Mask = Bool[Array, "batch length"]
Chosen = Int[Array, "batch length k"] | None


class Check(NamedTuple):
    build: Callable[[ModelConfig], nnx.Module]
    # `(module, kernels, states, other states, live tokens) -> (results, chosen experts)`
    run: Callable[[Any, Kernels, States, States, Mask], tuple[PyTree, Chosen]]
    differentiable: bool = True


def _block(config: ModelConfig) -> Block:
    return Block(config, causal=True, cross=True, rngs=nnx.Rngs(0))


def _sublayer(
    name: str, block: Block, kernels: Kernels, h: States, other: States, mask: Mask
) -> tuple[PyTree, Chosen]:
    layer = getattr(block, name)
    if name != "feed_forward":
        if name == "cross_attention":  # Few keys take other kernels than self-attention's many.
            other = other[:, :SHORT_SOURCE]
        batch, length = other.shape[:2]
        real = jnp.arange(length)[None] < length - jnp.arange(batch)[:, None] % length
        layer = partial(layer, memory=layer.project_kv(other, kernels(real)))
    h, routing = block.residuals[name](layer, h, kernels(mask), jax.random.key(0))
    chosen, _, usage = routing or (None, None, None)  # A user's sublayer may have no router.
    return (keep_rows(mask, h), usage), chosen


def _loop(config: ModelConfig) -> HaltingLoop:
    return HaltingLoop(HaltingHead(config.width, dtype=config.dtype, rngs=nnx.Rngs(0)))


def _halting(
    loop: HaltingLoop, kernels: Kernels, x: States, other: States, mask: Mask
) -> tuple[PyTree, None]:
    def step(now: Step, _: None) -> tuple[States, None, None]:
        return now.live.map(lambda h, other: jnp.tanh(h + other), now.h, other), None, None

    looped = loop.run(step, x, mask, steps=2, threshold=1, kernels=kernels)
    return (looped.output, looped.remaining), None


def _decoder(config: ModelConfig) -> Stack:
    """With no choice of experts or depth, so that rounding can change neither."""
    one = {"experts": 1, "top_k": 1}
    layers = {n: getattr(config, n).model_copy(update=one) for n in ("attention", "feed_forward")}
    plain = {"steps": 1, "group": 1, "prelude": 0, "coda": 0, "halting": False}
    config = config.model_copy(update=layers | plain)
    return Stack(config, causal=True, cross=True, rngs=nnx.Rngs(0))


def _decoding(
    stack: Stack, kernels: Kernels, _: States, states: States, mask: Mask
) -> tuple[PyTree, None]:
    """Two hypotheses for each source, which swap their histories at every token."""
    sources, is_open = states[::2], mask[::2, :1].repeat(2, 0)
    real = jnp.ones(sources.shape[:2], bool)
    encoded = StackOutput(sources, real, real[None].astype(float), real.astype(int), {}, {})
    decoder, rows = CachedDecoder(stack, kernels, 1.0, copies=2), len(states)

    def extend(state: DecoderState, position: Array) -> tuple[DecoderState, States]:
        state = decoder.begin(state, states[:, position, None], position[None, None], is_open)
        output, state = decoder.finish(decoder.step(0, state), is_open)
        swapped = state.cache.reordered(jnp.arange(rows) ^ 1)
        return state._replace(cache=swapped), keep_rows(is_open, output)

    positions = min(4, mask.shape[1])
    state = decoder.empty(len(sources), positions + 2, real.shape[1])
    state = decoder.with_sources(state, jnp.arange(len(sources)), encoded)
    return jax.lax.scan(extend, state, jnp.arange(positions))[1], None


CHECKS = {
    "feed_forward": Check(_block, partial(_sublayer, "feed_forward")),
    "self_attention": Check(_block, partial(_sublayer, "self_attention")),
    "cross_attention": Check(_block, partial(_sublayer, "cross_attention")),
    "halting": Check(_loop, _halting),
    "decoding": Check(_decoder, _decoding, differentiable=False),
}
