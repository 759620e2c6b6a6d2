"""An encoder or a decoder: opening blocks, a tied group in the halting loop, and closing blocks."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from sut.config import ModelConfig
from sut.kernels import Kernels, select_kernels
from sut.kernels.interface import select_rows
from sut.model.block import Block, States, layer_norm
from sut.model.dropout import Key, fold_in
from sut.model.halting import HaltingHead, HaltingLoop, Looped, Step
from sut.model.memory import Memory
from sut.model.router import Routing, Usage
from sut.model.step_count import step_limits

Routers = dict[str, Routing]


class Choices(NamedTuple):
    """Zero where a token is not live. A compiled program that does not use them drops them."""

    chosen: Int[Array, "steps batch length k"]
    gates: Float[Array, "steps batch length k"]


class StackOutput(NamedTuple):
    states: States
    mask: Bool[Array, "batch length"]
    remaining: Float[Array, "steps batch length"]
    depth: Int[Array, "batch length"]  # Opening and closing blocks do not count.
    # By router, with a leading axis for the steps that it served.
    usage: dict[str, Usage]
    routing: dict[str, Choices]


class _Context(NamedTuple):
    """What all the blocks of one pass share."""

    mask: Bool[Array, "batch length"]
    source: StackOutput | None
    key: Key
    kernels: Kernels

    def source_memory(self, block: Block) -> Memory | None:
        source = self.source
        return source and block.remember_source(source.states, self.kernels(source.mask))


class Stack(nnx.Module):
    """`causal` hides later tokens. `cross` adds attention to the output of another stack.

    In an untied stack, `blocks` has one block for each step, and they run in a row.
    """

    def __init__(
        self, config: ModelConfig, *, causal: bool = False, cross: bool = False, rngs: nnx.Rngs
    ) -> None:
        def blocks(count: int) -> nnx.List[Block]:
            new = partial(Block, config, causal=causal, cross=cross, rngs=rngs)
            return nnx.List([new() for _ in range(count)])

        self.config, self.causal = config, causal
        self.blocks = blocks(config.group if config.tied else config.steps)
        head = (
            HaltingHead(config.width, bias=config.halting_bias, rngs=rngs)
            if config.halting
            else None
        )
        self.loop = HaltingLoop(head)
        self.final_norm = layer_norm(config.width, rngs) if config.norm == "pre" else None
        self.opening, self.closing = blocks(config.opening), blocks(config.closing)

    def __call__(
        self,
        x: States,
        mask: Bool[Array, "batch length"],
        source: StackOutput | None = None,
        *,
        threshold: Float[Array, ""] | float | None = None,
        key: Key = None,
        kernels: Kernels | None = None,
    ) -> StackOutput:
        """`threshold` and `kernels` default to the config's. A `key` turns dropout on."""
        config = self.config
        context = _Context(mask, source, key, kernels or select_kernels(config.kernels))
        if config.tied:
            x, first = self._run_row(self.opening, "opening", 0, x, context)
            threshold = config.threshold if threshold is None else threshold
            x, remaining, depth, routers = self._run_loop(x, threshold, context)
            x, last = self._run_row(self.closing, "closing", -config.closing, x, context)
            routers = first | routers | last
        else:
            x, routers = self._run_row(self.blocks, "", 0, x, context)
            remaining = jnp.broadcast_to(mask.astype(float), (config.steps, *mask.shape))
            depth = jnp.where(mask, config.steps, 0)
        if self.final_norm is not None:
            x = context.kernels(mask).update(self.final_norm, x)
        return StackOutput(x, mask, remaining, depth, *_by_kind(routers))

    def _run_loop(
        self, x: States, threshold: Float[Array, ""] | float, context: _Context
    ) -> Looped:
        config, mask = self.config, context.mask
        sources = [context.source_memory(block) for block in self.blocks]

        def run_group(step: Step, old: list[Memory]) -> tuple[States, list[Memory], Routers]:
            # A halted token's key and value are made once more, if anyone is left to read them.
            stale = context.kernels(step.changed & step.live.mask.any(1, keepdims=True))
            h, memories = step.h, []
            routers: Routers = {}
            for index, block in enumerate(self.blocks):
                # Within a group, a live token offers its new state, and a halted one its output.
                offered = select_rows(step.live.mask, h, step.s) if index else step.s
                memories.append(block.remember(offered, stale, old[index]))
                layer = config.opening + step.number * config.group + index
                key = fold_in(context.key, layer)
                h, found = block(h, memories[-1], sources[index], step.live, key, layer=layer)
                routers |= _prefixed(f"group{index}/" * (config.group > 1), found)
            return h, memories, routers

        return self.loop(
            run_group,
            x,
            mask,
            steps=config.steps,
            threshold=threshold,
            carry=[block.self_attention.empty_memory(mask) for block in self.blocks],
            kernels=context.kernels,
            remat=config.remat,
            limits=step_limits(config, mask, self.causal),
        )

    def _run_row(
        self, blocks: Iterable[Block], name: str, first_layer: int, x: States, context: _Context
    ) -> tuple[States, Routers]:
        """Each block once, for every token."""

        def run_block(block: Block, layer: int, x: States) -> tuple[States, Routers]:
            live = context.kernels(context.mask)
            key = fold_in(context.key, layer % self.config.layers)
            own, source = block.remember(x, live), context.source_memory(block)
            return block(x, own, source, live, key, layer=layer)

        routers: Routers = {}
        for index, block in enumerate(blocks):
            step = partial(run_block, block, first_layer + index)
            x, found = (jax.checkpoint(step) if self.config.remat else step)(x)
            routers |= _prefixed(f"{name}{index}/", found)
        return x, jax.tree.map(lambda x: x[None], routers)


def _prefixed(prefix: str, routers: Routers) -> Routers:
    return {prefix + name: routing for name, routing in routers.items()}


def _by_kind(routers: dict[str, Any]) -> tuple[dict[str, Usage], dict[str, Choices]]:
    usage = {name: routing.usage for name, routing in routers.items()}
    return usage, {
        name: Choices(routing.chosen, routing.gates) for name, routing in routers.items()
    }
