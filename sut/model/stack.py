"""An encoder or a decoder: a prelude, a tied group of blocks in the halting loop, and a coda."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from sut.config import ModelConfig
from sut.kernels import Kernels, Live, select_kernels
from sut.kernels.arrays import keep_rows, select_rows
from sut.kernels.attended import Start
from sut.model.adapters import at_own_steps, at_step, make_adapters
from sut.model.attention.key_values import CacheView, KeyValues
from sut.model.attention.patterns import Layer
from sut.model.block import Block, States
from sut.model.depth import Unrolling
from sut.model.dropout import Key, drop_sequences, fold_in
from sut.model.experts import remove_biases
from sut.model.halting.loop import HaltingLoop, Looped, Step
from sut.model.halting.rules import halting_probability
from sut.model.halting.step_count import step_limits
from sut.model.kv_cache import OpenCache
from sut.model.norms import make_norm
from sut.model.outputs import Choices, Exits, StackOutput, StatesByStep
from sut.model.step_inputs import Injection, StepEmbedding

# By the name of the block: what its routers did or, for a KV cache, its keys and values. Each has a
# leading axis for the steps that the block served.
Records = dict[str, Any]
SourceKV = Callable[[Layer], Any]  # From a step to the keys and values of the source.


class Context(NamedTuple):
    """What stays the same throughout one pass over a stack."""

    mask: Bool[Array, "batch length"]
    kernels: Kernels
    threshold: Float[Array, ""] | float
    limits: Int[Array, "*#tokens"] | int  # The maximum depth of each token.
    source_kv: Mapping[str, SourceKV]  # For cross-attention, by block.
    key: Key = None
    unrolling: Unrolling | None = None
    documents: Int[Array, "batch length"] | None = None
    records_states: bool = False
    records_kv: bool = False
    cache: OpenCache | None = None  # In decoding, it holds the tokens before `position`.
    position: Start = 0


class Stack(nnx.Module):
    """`causal` hides later tokens. `cross` adds attention to the output of another stack.

    An untied stack has one block for each step, and no loop.
    """

    def __init__(
        self, config: ModelConfig, *, causal: bool = False, cross: bool = False, rngs: nnx.Rngs
    ) -> None:
        def blocks(count: int) -> nnx.List[Block]:
            new = partial(config.part("block"), config, causal=causal, cross=cross, rngs=rngs)
            return nnx.List([new() for _ in range(count)])

        self.config, self.causal = config, causal
        self.blocks = blocks(config.group if config.tied else config.steps)
        self.loop = HaltingLoop.of(config, rngs)
        self.final_norm = make_norm(config, rngs) if config.norm != "post" else None
        self.prelude, self.coda = blocks(config.prelude), blocks(config.coda)
        self.injection = Injection.chosen(config, "injection", rngs)
        self.step_embedding = StepEmbedding.chosen(config, "step_embedding", rngs)
        if not config.bias:
            remove_biases(self)
        adapted = self.blocks if config.adapter_rank else []
        self.adapters = nnx.List(
            [make_adapters(block, config.steps, config.adapter_rank, rngs) for block in adapted]
        )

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
        documents: Int[Array, "batch length"] | None = None,
    ) -> StackOutput:
        """`threshold` and `kernels` default to the config's. A `key` turns dropout on.

        In self-attention a token sees only those with its own number in `documents`. The numbers
        must never fall along a row, padding included.
        """
        kernels = kernels or select_kernels(self.config.kernels)
        context = Context(
            mask,
            kernels,
            threshold=self.config.threshold if threshold is None else threshold,
            limits=step_limits(self.config, mask, self.causal, documents),
            source_kv=self.project_source_kv(source, kernels),
            key=key,
            unrolling=unrolling,
            documents=documents,
            records_states=hidden_states or self.loop.rule.scores_every_step,
        )
        return self._output(*self.forward(x, context), context)

    def forward(self, x: States, context: Context) -> tuple[States, Looped, Records]:
        """For whole sequences. `sut.model.decoding` takes the same parts a token at a time."""
        x, prelude_records = self.run_once("prelude", x, context)
        looped = self._run_loop(x, context) if self.config.tied else self.run_untied(x, context)
        states, coda_records = self.run_coda(looped.output, context)
        return states, looped, prelude_records | looped.records[0] | coda_records

    def _run_loop(self, x: States, context: Context) -> Looped:
        # Keys and values pass from step to step, so that a halted token's are not made again.
        no_kv = {
            name: block.self_attention.empty_kv(context.mask)
            for name, block in self.named("group").items()
        }
        looped = self.loop.run(
            partial(self.step, x, context),
            x,
            context.mask,
            steps=self.config.steps,
            threshold=context.threshold,
            carry=no_kv,
            kernels=context.kernels,
            remat=self.config.remat,
            limits=context.limits,
            unrolling=context.unrolling,
        )
        if self.injection:
            return looped._replace(
                s=self.injection.apply(looped.s, x, context.kernels(context.mask))
            )
        return looped

    def step(
        self, x: States, context: Context, step: Step, old_kv: dict[str, KeyValues | None]
    ) -> tuple[States, dict[str, KeyValues | None], tuple[Records, States | None]]:
        """`h ← block(h, keys and values from s)`, for each block of the tied group."""
        number, live, residual = step.number, step.live, step.h
        taken = number
        if context.unrolling and context.unrolling.start:  # An injection tells 0 from more.
            taken += context.unrolling.start.goes_on[:, None]
        h = self._with_step_inputs(step.h, x, taken, live, live)
        s = self._with_step_inputs(step.s, x, taken, live, context.kernels(step.changed))
        # A token that has just halted gets its last key and value, if anyone is left to read them.
        stale = live if context.cache else context.kernels(step.changed & live.mask.any(1)[:, None])
        new_kv, records = dict(old_kv), {}
        for index, (name, block) in enumerate(self.group_at(number).items()):
            layer = self.config.prelude + number * self.config.group + index
            # Later blocks attend to a live token's new state, and to a halted token's output.
            kv_input = select_rows(live.mask, h, s) if index else s
            kv = _keys_and_values(block, kv_input, stale, old_kv[name], context)
            h, records[name] = self._run_block(name, block, layer, h, residual, kv, live, context)
            new_kv[name], residual = kv, h
        return h, new_kv, (records, h if context.records_states else None)

    def run_untied(self, x: States, context: Context) -> Looped:
        h, states, masks, records = x, [], [], {}
        for layer, (name, block) in enumerate(self.named("group").items()):
            key = fold_in(context.key, self.config.layers + layer)
            mask = drop_sequences(context.mask, self.config.layer_dropout, key)
            new, records[name] = self._run_layer(
                name, block, layer, h, context._replace(mask=mask), stack_input=x
            )
            h = select_rows(mask, new, h) if self.config.layer_dropout else new
            states.append(h)
            masks.append(mask)
        taken = jnp.stack(masks)
        by_step = jnp.stack(states) if context.records_states else None
        return Looped(h, taken.astype(float), taken.sum(0), (records, by_step), h)

    def run_coda(self, x: States, context: Context) -> tuple[States, Records]:
        x, records = self.run_once("coda", x, context)
        if self.final_norm:
            x = context.kernels(context.mask).update(self.final_norm, x)
        return x, records

    def run_once(self, part: str, x: States, context: Context) -> tuple[States, Records]:
        """The prelude or the coda, whose layers count back from the end of the stack."""
        blocks, records = self.named(part), {}
        first = -len(blocks) if part == "coda" else 0
        for layer, (name, block) in enumerate(blocks.items(), first):
            x, records[name] = self._run_layer(name, block, layer, x, context)
        return x, records

    def _run_layer(
        self,
        name: str,
        block: Block,
        layer: int,
        h: States,
        context: Context,
        stack_input: States | None = None,
    ) -> tuple[States, Any]:
        """A block outside the loop. Given the stack's input, it counts as a step."""

        def run(residual: States, x: States | None) -> tuple[States, Any]:
            live = context.kernels(context.mask)
            h = residual if x is None else self._with_step_inputs(residual, x, layer, live, live)
            kv = _keys_and_values(block, h, live, None, context)
            h, record = self._run_block(name, block, layer, h, residual, kv, live, context)
            return h, jax.tree.map(lambda x: x[None], record)

        remat = self.config.remat and not context.cache
        return (jax.checkpoint(run) if remat else run)(h, stack_input)

    def _run_block(
        self,
        name: str,
        block: Block,
        layer: Layer,
        h: States,
        residual: States,
        kv: KeyValues,
        live: Live,
        context: Context,
    ) -> tuple[States, Any]:
        own: KeyValues | CacheView = kv._replace(documents=context.documents)
        if context.cache:
            context.cache.store(kv, layer, live)
            own = context.cache.view(layer)
        key = None if context.cache else fold_in(context.key, layer % self.config.layers)
        step = (layer - self.config.prelude) // self.config.group
        source = context.source_kv[name](step) if context.source_kv else None
        h, routers = block(h, own, source, live, key, context.position, layer, residual)
        return h, (kv.keys, kv.values) if context.records_kv else routers

    def _with_step_inputs(
        self, h: States, x: States, number: Layer, live: Live, changed: Live
    ) -> States:
        """A halted token takes no step, so it gets no step embedding."""
        if self.injection:
            h = self.injection.apply(h, x, changed, number)
        if self.step_embedding:
            h = self.step_embedding.apply(h, live, number)
        return h

    def _output(
        self, states: States, looped: Looped, records: Records, context: Context
    ) -> StackOutput:
        rule, remaining, depth = self.loop.rule, looped.remaining, looped.depth
        by_step = exits = None
        if context.records_states:
            last = depth if self.config.tied else context.mask * self.config.steps
            by_step = _held_once_halted(looped.records[1], last)
        if rule.scores_every_step:
            outputs = jax.lax.map(lambda h: self.run_coda(h, context)[0], by_step)
            exits = Exits(outputs, halting_probability(remaining))
        routers = {
            block + sublayer: routing
            for block, by_sublayer in records.items()
            for sublayer, routing in by_sublayer.items()
        }
        usage = {name: routing.usage for name, routing in routers.items()}
        choices = {name: Choices(x.chosen, x.gates) for name, x in routers.items()}
        cost = rule.checked("cost", rule.cost(remaining, depth), depth)
        return StackOutput(
            states, context.mask, remaining, depth, usage, choices, cost, by_step, exits, looped.end
        )

    def named(self, part: str) -> dict[str, Block]:
        """The blocks of the "prelude", "group" or "coda", by the prefix of their routers' names."""
        blocks = {"prelude": self.prelude, "group": self.blocks, "coda": self.coda}[part]
        if part == "group" and self.config.tied and len(blocks) == 1:
            return {"": blocks[0]}
        prefix = part if self.config.tied else ""
        return {f"{prefix}{index}/": block for index, block in enumerate(blocks)}

    def first_layers(self) -> dict[str, int]:
        """For each block, the number of the first layer that it serves."""
        coda = enumerate(self.named("coda"), self.config.layers - self.config.coda)
        numbered = [*enumerate(self.named("prelude") | self.named("group")), *coda]
        return {name: layer for layer, name in numbered}

    def group_at(self, step: Layer) -> dict[str, Block]:
        """The tied blocks, with any adapters of this step, or of each token's own."""
        blocks = self.named("group")
        for name, adapters in zip(list(blocks), self.adapters, strict=False):
            adapted = at_own_steps if jnp.ndim(step) else partial(at_step, step=step)
            blocks[name] = adapted(blocks[name], adapters)
        return blocks

    def project_source_kv(
        self, source: StackOutput | None, kernels: Kernels
    ) -> dict[str, SourceKV]:
        """Each block's keys and values for cross-attention, made once for all tokens."""
        if source is None:
            return {}

        def project(blocks: dict[str, Block]) -> dict[str, KeyValues | None]:
            live = kernels(source.mask)
            return {name: x.project_source_kv(source.states, live) for name, x in blocks.items()}

        group = {} if self.adapters else self.named("group")
        fixed = project(self.named("prelude") | group | self.named("coda"))
        found: dict[str, SourceKV] = {name: partial(_at_any_step, kv) for name, kv in fixed.items()}
        if self.adapters:
            steps = jnp.arange(self.config.steps)
            by_step = jax.lax.map(lambda step: project(self.group_at(step)), steps)
            found |= {name: partial(_at_step, kv) for name, kv in by_step.items()}
        return found


def _keys_and_values(
    block: Block, s: States, live: Live, old: KeyValues | None, context: Context
) -> KeyValues:
    if context.cache:
        return block.new_kv(s, live, context.position)
    return block.project_kv(s, live, old)


def _at_any_step(kv: KeyValues | None, _: Layer) -> KeyValues | None:
    return kv


def _at_step(by_step: KeyValues | None, step: Layer) -> KeyValues | None:
    return jax.tree.map(lambda x: x[step], by_step)


def _held_once_halted(states: StatesByStep, depth: Int[Array, "batch length"]) -> StatesByStep:
    step = jnp.minimum(jnp.arange(len(states))[:, None, None], depth[None] - 1)
    held = jnp.take_along_axis(states, step[..., None], axis=0, mode="clip")
    return keep_rows(step >= 0, held)
