"""One update of the weights, as a compiled function over the mesh."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from sut.config import Config
from sut.data.batching import Batch
from sut.kernels.arrays import merge_axes
from sut.model import Transformer, VocabSpec
from sut.model.depth import LoopState, Unrolling
from sut.model.extra_loss import ExtraLoss, ForwardPass, Scalar
from sut.model.halting.rules import Halting
from sut.model.state import StateSums, next_state, state_sums
from sut.model.weights import (
    Weights,
    abstract_model,
    parameters_of,
    refusing_assignments,
    roles_of,
    weights_of,
    with_weights,
)
from sut.parallel import Partitioner
from sut.parallel.mesh import AXES
from sut.parallel.partitioner import EVERYWHERE, ROWS, sum_gradients
from sut.training.freezing import frozen_names, require_some_trained
from sut.training.losses import Objective, Share, Sums
from sut.training.metrics import Metrics, count
from sut.training.optimizer import learning_rate, make_optimizer
from sut.training.output_loss import expected_output_loss, output_loss
from sut.training.segments import Carry, one_segment
from sut.training.train_state import TrainState, averaged

Number = Int[Array, ""]
Shapes = tuple[tuple[int, ...], ...]  # Of a batch's source and target.
_DEPTH_STREAM = 2**31 - 1  # No share of a batch has this number, and all of them take one depth.


class Rows(NamedTuple):
    """What devices and microbatches share out."""

    batch: Batch
    start: LoopState | None


class Tallies(NamedTuple):
    """The sums of a forward pass that take no gradient."""

    counts: Metrics
    for_state: StateSums
    end: Halting | None = None  # No sum: the loop's last state, if the next update needs it.


class Handover(NamedTuple):
    """What the next state takes from a batch, beside its gradients."""

    for_state: StateSums
    carry: Carry | None


class TrainStep:
    def __init__(
        self,
        config: Config,
        symbols: VocabSpec,
        partitioner: Partitioner | None = None,
        losses: Mapping[str, ExtraLoss] | None = None,
        warmup_delay: float = 0,
    ) -> None:
        """`losses` are the task's own."""
        config = one_segment(config)
        self.config, self.partitioner = config, partitioner or Partitioner(config)
        self.model = abstract_model(config.model, symbols)
        self._applying: jax.stages.Compiled | None = None
        self.frozen = frozen_names(config.train.freeze, weights_of(self.model))
        self._trained = [name for name in parameters_of(self.model) if name not in self.frozen]
        require_some_trained(config.train.freeze, parameters_of(self.model), len(self._trained))
        roles = self.trained(roles_of(self.model))
        self.optimizer = make_optimizer(config.optimizer, config.train.updates, roles, warmup_delay)
        self._rate = partial(
            learning_rate, config.optimizer, config.train.updates, delay=warmup_delay
        )
        self.objective = Objective(config.loss, losses)
        self._draw_depth = config.train.part("depth")(config)
        train, devices = config.train, self.partitioner.mesh.size
        at_once = devices * (train.microbatch_tokens or train.batch_tokens)
        self.microbatches = -(-train.batch_tokens // at_once)
        self._parts = devices * self.microbatches
        # Whether a term compares rows that no one forward pass holds together.
        self._gathers_rows = bool(self.objective.batch_terms) and self._parts > 1

    def fitted_rows(self, rows: int) -> int:
        """The batch size, rounded up so that all devices and microbatches get equal parts."""
        return rows + -rows % self._parts

    def trained(self, by_weight: Mapping[str, Any]) -> dict[str, Any]:
        """Only for the weights that take a gradient: the parameters that are not frozen."""
        return {name: by_weight[name] for name in self._trained}

    def state_shapes(self) -> TrainState:
        """The state's shapes, with their shardings. The carry's depend on the batch."""
        return self.partitioner.placed(jax.eval_shape(self._starting, weights_of(self.model)))

    def carry_shapes(self, shapes: Shapes) -> Carry | None:
        if not self.config.train.segment_steps:
            return None
        rows = partial(jax.ShapeDtypeStruct, sharding=self.partitioner.rows)
        batch: Any = (rows(shape, jnp.int32) for shape in shapes)
        found = Carry.shapes(self.model, Batch(*batch))
        return jax.tree.map(lambda x: rows(x.shape, x.dtype), found)

    def initial_state(self, adapt: Callable[..., Weights] = dict, *trained: Weights) -> TrainState:
        """Its weights are `adapt(fresh weights, *trained)`."""

        def initialise(*trained: Weights) -> TrainState:
            model = Transformer(self.config.model, self.model.symbols, rngs=nnx.Rngs(self._key(0)))
            return self._starting(adapt(weights_of(model), *trained))

        # It runs once, and optimising each weight's random numbers would take a CPU far longer.
        options = (
            {"xla_backend_optimization_level": 0}
            if self.partitioner.device.platform == "cpu"
            else {}
        )
        shardings = self.partitioner.shardings(self.state_shapes())
        return jax.jit(initialise, out_shardings=shardings, compiler_options=options)(*trained)

    def trace(self, shapes: Shapes) -> jax.stages.Traced:
        """`(state, batch, updates done, signals) -> (state, metrics)`, for a batch of these shapes.

        `signals` has a number for each device. The largest comes back as the metric `signal`, which
        lets hosts agree on when to stop. The state is donated.
        """
        state, batch, done, signals = self._arguments(shapes)
        return self._donating(self.update, state).trace(state, batch, done, signals)

    def compile(self, shapes: tuple[tuple[int, ...], ...]) -> Callable[..., Any]:
        """The compiled update. On one CPU, all shapes share one program for the optimiser."""
        if self.partitioner.device.platform != "cpu" or self.partitioner.mesh.size > 1:
            return self.trace(shapes).lower().compile()
        state, batch, done, signals = self._arguments(shapes)
        traced = jax.jit(self.gradients).trace(state.weights, batch, done, state.carry)
        with ThreadPoolExecutor(1) as pool:
            compiling = pool.submit(traced.lower().compile)
            if self._applying is None:
                apply = self._donating(self._apply, state)
                found = self.trained(state.weights), traced.out_info[2]
                self._applying = apply.lower(state, *found, done, signals).compile()
        find_gradients, applying = compiling.result(), self._applying

        def update(state: TrainState, batch: Batch, done: Number, signals: Array) -> Any:
            gradients, metrics, handover = find_gradients(state.weights, batch, done, state.carry)
            state, more = applying(state, gradients, handover, done, signals)
            return state, dict(sorted((metrics | more).items()))

        return update

    def gradients(
        self, weights: Weights, batch: Batch, done: Number, carry: Carry | None = None
    ) -> tuple[Weights, Metrics, Handover]:
        """Of the whole batch, however many devices and microbatches share it."""
        specs = self.partitioner.specs(self.trained(weights))

        def on_device(weights: Weights, rows: Rows, done: Number) -> Any:
            passes = self._one_pass if self.microbatches == 1 else self._two_passes
            gradients, sums, tallies = passes(weights, rows, done)
            loss, terms = self._loss(sums, weights, done)
            if self._gathers_rows:
                # These terms read weights after the sums, and each device has done that in full.
                direct = jax.grad(lambda x: self._loss(sums, weights | x, done)[0])(
                    self.trained(weights)
                )
                gradients = optax.tree.add_scale(gradients, 1 / self.partitioner.mesh.size, direct)
            counts, for_state = jax.lax.psum((tallies.counts, tallies.for_state), AXES)
            metrics = {"loss": loss, **terms, **counts}
            return sum_gradients(gradients, specs), metrics, for_state, tallies.end

        rows = Rows(carry.refilled(batch), carry.loop) if carry else Rows(batch, None)
        results = (specs, EVERYWHERE, EVERYWHERE, ROWS)
        gradients, metrics, for_state, end = self.partitioner.on_each_device(
            on_device, weights, inputs=(ROWS, EVERYWHERE), results=results
        )(weights, rows, done)
        if carry:
            carry = Carry.after(self.model, rows.batch, end, done + 1, self.config.train.segments)
        return gradients, metrics, Handover(for_state, carry)

    def update(
        self, state: TrainState, batch: Batch, done: Number, signals: Int[Array, " devices"]
    ) -> tuple[TrainState, Metrics]:
        """One update: the gradients, and then the optimiser."""
        gradients, metrics, handover = self.gradients(state.weights, batch, done, state.carry)
        state, more = self._apply(state, gradients, handover, done, signals)
        return state, metrics | more

    def _starting(self, weights: Weights) -> TrainState:
        trained = self.trained(weights)
        average = optax.tree.zeros_like(trained) if self.config.train.ema else None
        return TrainState(weights, self.optimizer.init(trained), average)

    def _arguments(self, shapes: Shapes) -> tuple[TrainState, Batch, Any, Any]:
        """The arguments of `update`, as shapes with their shardings."""
        partitioner = self.partitioner
        rows = partial(jax.ShapeDtypeStruct, dtype=jnp.int32, sharding=partitioner.rows)
        done = jax.ShapeDtypeStruct((), jnp.int32, sharding=partitioner.everywhere)
        batch: Any = map(rows, shapes)
        state = self.state_shapes()._replace(carry=self.carry_shapes(shapes))
        return state, Batch(*batch), done, rows((partitioner.mesh.size,))

    def _donating(self, function: Callable[..., Any], state: TrainState) -> jax.stages.Wrapped:
        """For a function from a state, which it overwrites, to the next one and metrics."""
        results = (jax.tree.map(lambda x: x.sharding, state), self.partitioner.everywhere)
        return jax.jit(function, donate_argnums=0, out_shardings=results)

    def _apply(
        self,
        state: TrainState,
        gradients: Weights,
        handover: Handover,
        done: Number,
        signals: Int[Array, " devices"],
    ) -> tuple[TrainState, Metrics]:
        trained = self.trained(state.weights)
        changes, optimizer = self.optimizer.update(gradients, state.optimizer, trained)
        trained = optax.apply_updates(trained, changes)
        weights = state.weights | trained
        moved = next_state(self.model, weights, handover.for_state, self.config.loss)
        weights |= {name: x for name, x in moved.items() if name not in self.frozen}
        decay = self.config.train.ema
        average = averaged(state.average, trained, decay, done + 1) if decay else None
        return TrainState(weights, optimizer, average, handover.carry), {
            "weight_norm": optax.tree.norm(trained),
            "gradient_norm": optax.tree.norm(gradients),
            "learning_rate": self._rate(done),
            "signal": signals.max(),
        }

    # MIM is no mean over tokens, so the losses of a batch's parts do not add up to its own. It is
    # a function of sums, though. Each part is differentiated through its share of those sums, with
    # the cotangent that the loss has at their totals.

    def _one_pass(
        self, weights: Weights, rows: Rows, done: Number
    ) -> tuple[Weights, Sums, Tallies]:
        sums, pull_back, tallies = self._linearised(weights, rows, done, 0)
        totals = jax.lax.psum(sums, AXES)
        return pull_back(self._cotangent(totals, weights, done))[0], totals, tallies

    def _two_passes(
        self, weights: Weights, rows: Rows, done: Number
    ) -> tuple[Weights, Sums, Tallies]:
        """The compiler keeps only as much of the first pass as the cotangent depends on.

        If every term is a mean over tokens, that is only the count of them.
        """
        parts = jax.tree.map(lambda x: x.reshape(self.microbatches, -1, *x.shape[1:]), rows)
        sums, _ = _sum_over(lambda x, part: (self._forward(weights, x, done, part)[0], None), parts)
        cotangent = self._cotangent(jax.lax.psum(sums, AXES), weights, done)

        def both_ways(rows: Rows, part: Number) -> tuple[Any, Halting | None]:
            sums, pull_back, tallies = self._linearised(weights, rows, done, part)
            return (pull_back(cotangent)[0], sums, tallies._replace(end=None)), tallies.end

        (gradients, sums, tallies), ends = _sum_over(both_ways, parts)
        return gradients, jax.lax.psum(sums, AXES), tallies._replace(end=merge_axes(ends, 2))

    def _linearised(
        self, weights: Weights, rows: Rows, done: Number, part: Number | int
    ) -> tuple[Sums, Callable[[Sums], tuple[Weights]], Tallies]:
        def forward(trained: Weights) -> tuple[Sums, Tallies]:
            return self._forward(weights | trained, rows, done, part)

        return jax.vjp(forward, self.trained(weights), has_aux=True)

    @refusing_assignments()
    def forward(
        self,
        weights: Weights,
        batch: Batch,
        key: PRNGKeyArray,
        unrolling: Unrolling | None = None,
        share: Share | None = None,
    ) -> tuple[Sums, Callable[[], Tallies]]:
        """The sums for the loss, and a function that gives those for the log and the state."""
        model, (source, target) = with_weights(self.model, weights), map(jnp.asarray, batch)
        kernels, smoothing = self.partitioner.kernels, self.config.loss.label_smoothing
        states, stacks = model.read_out(
            source,
            target,
            key=key,
            kernels=kernels,
            hidden_states=self.objective.needs_hidden_states,
            unrolling=unrolling,
            packed=model.symbols.packed,
        )
        loss, correct = output_loss(model, states, target, smoothing, kernels)
        if exits := model.exits(stacks, source, target):
            loss = loss._replace(
                total=expected_output_loss(model, exits, target, smoothing, kernels)
            )
        forward = ForwardPass(stacks, source, target, model)
        sums = self.objective.sums(loss, forward, share)
        counts = {"targets": loss.tokens, "correct": correct}
        end = stacks["encoder"].end if unrolling and unrolling.start else None
        return sums, lambda: Tallies(
            counts | count(model, stacks, source), state_sums(forward), end
        )

    def _forward(
        self, weights: Weights, rows: Rows, done: Number, part: Number | int
    ) -> tuple[Sums, Tallies]:
        number = jax.lax.axis_index(AXES) * self.microbatches + part
        share = Share(number, self._parts) if self._gathers_rows else None
        key = self._key(done + 1)
        unrolling = self._draw_depth(jax.random.fold_in(key, _DEPTH_STREAM))
        if rows.start:
            whole = Unrolling(jnp.asarray(self.config.model.steps))
            unrolling = (unrolling or whole)._replace(start=rows.start)
        sums, counted = self.forward(
            weights, rows.batch, jax.random.fold_in(key, number), unrolling, share
        )
        return sums, counted()

    def _loss(self, totals: Sums, weights: Weights, done: Number) -> tuple[Scalar, Metrics]:
        if self._gathers_rows:
            totals = self.objective.completed(totals, with_weights(self.model, weights))
        return self.objective(totals, done)

    def _cotangent(self, totals: Sums, weights: Weights, done: Number) -> Sums:
        return jax.grad(self._loss, has_aux=True)(totals, weights, done)[0]

    def _key(self, number: Number | int) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.key(self.config.train.seed), number)


def _sum_over(function: Callable[[Rows, Number], tuple[PyTree, PyTree]], parts: Rows) -> Any:
    """The sum of the function's first results, and the stack of its second."""
    function = jax.jit(function)  # So that finding its shapes does not trace it again.
    inputs = (parts, jnp.arange(len(parts.batch.source)))
    shapes, _ = function.eval_shape(*jax.tree.map(lambda x: x[0], inputs))

    def add(total: PyTree, part: tuple[Rows, Number]) -> tuple[PyTree, PyTree]:
        summed, stacked = function(*part)
        return optax.tree.add(total, summed), stacked

    return jax.lax.scan(add, optax.tree.zeros_like(shapes), inputs)
