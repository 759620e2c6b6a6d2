"""An encoder or a decoder: a prelude, a tied group of blocks in the halting loop, and a coda."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from sut.config import ModelConfig
from sut.kernels import Kernels, select_kernels
from sut.kernels.interface import keep_rows
from sut.model.attention.key_values import KeyValues
from sut.model.block import Block, States
from sut.model.depth import Unrolling
from sut.model.dropout import Key, fold_in
from sut.model.halting.loop import HaltingLoop
from sut.model.halting.rules import halting_probability
from sut.model.halting.step_count import step_limits
from sut.model.norms import make_norm
from sut.model.router import Routing, Usage
from sut.model.step_inputs import Injection, StepEmbedding
from sut.model.walk import Visit, Walk

StatesByStep = Float[Array, "steps batch length width"]
Documents = Int[Array, "batch length"] | None


class Choices(NamedTuple):
    """Zero where a token is not live. A compiled program that does not use them drops them."""

    chosen: Int[Array, "steps batch length k"]
    gates: Float[Array, "steps batch length k"]


class Exits(NamedTuple):
    """What each token would give if it halted at each step, and how likely that is."""

    outputs: Float[Array, "steps batch length features"]
    probability: Float[Array, "steps batch length"]


class StackOutput(NamedTuple):
    states: States
    mask: Bool[Array, "batch length"]
    remaining: Float[Array, "steps batch length"]
    depth: Int[Array, "batch length"]  # The prelude and the coda do not count.
    # By router, with a leading axis for the steps that it served.
    usage: dict[str, Usage]
    routing: dict[str, Choices]
    cost: Float[Array, "batch length"] | None = None  # As the halting rule counts it.
    hidden_states: StatesByStep | None = None  # `h` after each step. A halted token keeps its last.
    exits: Exits | None = None  # For a rule that scores every step.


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
        self.loop = HaltingLoop.of(config, rngs)
        self.final_norm = make_norm(config, rngs) if config.norm == "pre" else None
        self.prelude, self.coda = blocks(config.prelude), blocks(config.coda)
        self.injection = Injection.chosen(config, "injection", rngs)
        self.step_embedding = StepEmbedding.chosen(config, "step_embedding", rngs)

    def __call__(
        self,
        x: States,
        mask: Bool[Array, "batch length"],
        source: StackOutput | None = None,
        *,
        threshold: Float[Array, ""] | float | None = None,
        key: Key = None,
        kernels: Kernels | None = None,
        hidden_states: bool = False,
        unrolling: Unrolling | None = None,
        documents: Documents = None,
    ) -> StackOutput:
        """`threshold` and `kernels` default to the config's. A `key` turns dropout on.

        In self-attention a token sees only those with its own number in `documents`. The numbers
        must never fall along a row, padding included.
        """
        config, rule = self.config, self.loop.rule
        kernels = kernels or select_kernels(config.kernels)
        run_block = self.on_sequences(source, key, kernels, documents)
        walk = Walk(self, run_block, mask, kernels, config.remat)
        walked = walk(
            x,
            config.threshold if threshold is None else threshold,
            step_limits(config, mask, self.causal, documents),
            carry=[block.self_attention.empty_kv(mask) for block in self.blocks],
            unroll=key is not None,
            keep_states=hidden_states or rule.scores_every_step,
            unrolling=unrolling,
        )
        remaining, depth = walked.looped.remaining, walked.looped.depth
        by_step = exits = None
        if walked.by_step is not None:
            by_step = _held_once_halted(walked.by_step, depth)
            if rule.scores_every_step:
                outputs = jax.lax.map(lambda h: walk.finish(h)[0], by_step)
                exits = Exits(outputs, halting_probability(remaining))
        routers: dict[str, Any] = {
            place + name: routing
            for place, found in walked.records.items()
            for name, routing in found.items()
        }
        usage = {name: routing.usage for name, routing in routers.items()}
        choices = {name: Choices(x.chosen, x.gates) for name, x in routers.items()}
        cost = rule.checked("cost", rule.cost(remaining, depth), depth)
        return StackOutput(
            walked.states, mask, remaining, depth, usage, choices, cost, by_step, exits
        )

    def rows(self) -> tuple[dict[str, Block], dict[str, Block], dict[str, Block]]:
        """The blocks before the loop, in it and after it, by the prefix of their routers' names."""

        def named(prefix: str, blocks: nnx.List[Block]) -> dict[str, Block]:
            return {f"{prefix}{index}/": block for index, block in enumerate(blocks)}

        if not self.config.tied:
            return named("", self.blocks), {}, {}
        group = named("group", self.blocks) if len(self.blocks) > 1 else {"": self.blocks[0]}
        return named("prelude", self.prelude), group, named("coda", self.coda)

    def project_source_kv(
        self, source: StackOutput | None, kernels: Kernels
    ) -> dict[str, KeyValues | None]:
        """For each block, once for all its steps."""
        return {
            place: source and block.project_source_kv(source.states, kernels(source.mask))
            for row in self.rows()
            for place, block in row.items()
        }

    def on_sequences(
        self, source: StackOutput | None, key: Key, kernels: Kernels, documents: Documents = None
    ) -> Callable[[Visit, KeyValues | None], tuple[States, KeyValues, dict[str, Routing]]]:
        """How a `Walk` runs a block on whole sequences. It carries their keys and values."""
        sources = self.project_source_kv(source, kernels)

        def run_block(at: Visit, old: KeyValues | None) -> tuple[States, KeyValues, Any]:
            # A halted token's key and value are made once more, if anyone is left to read them.
            stale = at.changed & at.live.mask.any(1, keepdims=True)
            own = at.block.project_kv(at.offered, at.live if old is None else kernels(stale), old)
            block_key = fold_in(key, at.layer % self.config.layers)
            seen, source = own._replace(documents=documents), sources[at.place]
            h, routers = at.block(at.h, seen, source, at.live, block_key, 0, at.layer, at.kept)
            return h, own, routers

        return run_block


def _held_once_halted(states: StatesByStep, depth: Int[Array, "batch length"]) -> StatesByStep:
    step = jnp.minimum(jnp.arange(len(states))[:, None, None], depth[None] - 1)
    held = jnp.take_along_axis(states, step[..., None], axis=0, mode="clip")
    return keep_rows(step >= 0, held)
