"""An encoder or a decoder: one block in the halting loop, or a row of untied blocks."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from sut.config import ModelConfig
from sut.kernels import Kernels, select_kernels
from sut.model.attention import Memory
from sut.model.block import Block, States, layer_norm
from sut.model.dropout import Key, split
from sut.model.halting import HaltingHead, HaltingLoop, Step
from sut.model.router import Routing, Usage


class Choices(NamedTuple):
    """Zero where a token is not live. A compiled program that does not use them drops them."""

    chosen: Int[Array, "steps batch length k"]
    gates: Float[Array, "steps batch length k"]


class StackOutput(NamedTuple):
    states: States
    mask: Bool[Array, "batch length"]
    remaining: Float[Array, "steps batch length"]
    depth: Int[Array, "batch length"]
    # By router, with a leading axis for the steps that it served.
    usage: dict[str, Usage]
    routing: dict[str, Choices]


class Stack(nnx.Module):
    """`causal` hides later tokens. `cross` adds attention to the output of another stack."""

    def __init__(
        self, config: ModelConfig, *, causal: bool = False, cross: bool = False, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        count = 1 if config.tied else config.steps
        self.blocks = nnx.List(
            [Block(config, causal=causal, cross=cross, rngs=rngs) for _ in range(count)]
        )
        head = (
            HaltingHead(config.width, bias=config.halting_bias, rngs=rngs)
            if config.halting
            else None
        )
        self.loop = HaltingLoop(head)
        self.final_norm = layer_norm(config.width, rngs) if config.norm == "pre" else None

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
        kernels = kernels or select_kernels(self.config.kernels)
        if self.config.tied:
            threshold = self.config.threshold if threshold is None else threshold
            output = self._run_tied(x, mask, source, threshold, key, kernels)
        else:
            output = self._run_untied(x, mask, source, key, kernels)
        if self.final_norm is None:
            return output
        return output._replace(states=kernels(mask).update(self.final_norm, output.states))

    def _run_tied(
        self,
        x: States,
        mask: Bool[Array, "batch length"],
        source: StackOutput | None,
        threshold: Float[Array, ""] | float,
        key: Key,
        kernels: Kernels,
    ) -> StackOutput:
        block = self.blocks[0]
        source_memory = source and block.remember_source(source.states, kernels(source.mask))

        def run_block(step: Step, memory: Memory) -> tuple[States, Memory, dict[str, Routing]]:
            # A halted token's key and value are made once more, if anyone is left to read them.
            stale = kernels(step.changed & step.live.mask.any(1, keepdims=True))
            memory = block.remember(step.s, stale, memory)
            step_key = None if key is None else jax.random.fold_in(key, step.number)
            h, routers = block(step.h, memory, source_memory, step.live, step_key)
            return h, memory, routers

        looped = self.loop(
            run_block,
            x,
            mask,
            steps=self.config.steps,
            threshold=threshold,
            carry=block.self_attention.empty_memory(mask),
            kernels=kernels,
            remat=self.config.remat,
        )
        routers = _by_kind(looped.records)
        return StackOutput(looped.output, mask, looped.remaining, looped.depth, *routers)

    def _run_untied(
        self,
        x: States,
        mask: Bool[Array, "batch length"],
        source: StackOutput | None,
        key: Key,
        kernels: Kernels,
    ) -> StackOutput:
        live, steps = kernels(mask), len(self.blocks)

        def run_block(block: Block, x: States, key: Key) -> tuple[States, dict[str, Routing]]:
            source_memory = source and block.remember_source(source.states, kernels(source.mask))
            return block(x, block.remember(x, live), source_memory, live, key)

        routers: dict[str, Routing] = {}
        for index, (block, part) in enumerate(zip(self.blocks, split(key, steps), strict=True)):
            step = partial(run_block, block)
            x, found = (jax.checkpoint(step) if self.config.remat else step)(x, part)
            routers |= {f"{index}/{name}": routing for name, routing in found.items()}
        return StackOutput(
            x,
            mask,
            jnp.broadcast_to(mask.astype(float), (steps, *mask.shape)),
            jnp.where(mask, steps, 0),
            *_by_kind(jax.tree.map(lambda x: x[None], routers)),
        )


def _by_kind(routers: dict[str, Any]) -> tuple[dict[str, Usage], dict[str, Choices]]:
    usage = {name: routing.usage for name, routing in routers.items()}
    return usage, {
        name: Choices(routing.chosen, routing.gates) for name, routing in routers.items()
    }
