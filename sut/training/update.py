"""One update of the weights, as a compiled function over the mesh."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from sut.config import Config
from sut.data.batching import Batch
from sut.model import Symbols, Transformer
from sut.model.weights import Weights, blueprint, weights_of, with_weights
from sut.parallel import Layout
from sut.parallel.layout import EVERYWHERE, ROWS, sum_gradients
from sut.parallel.mesh import AXES
from sut.training.losses import Sums, add_up, pooled_loss
from sut.training.optimizer import learning_rate, make_optimizer
from sut.training.tallies import Tallies, count

Number = Int[Array, ""]


class TrainState(NamedTuple):
    weights: Weights
    optimizer: optax.OptState


class Updater:
    def __init__(self, config: Config, symbols: Symbols, layout: Layout | None = None) -> None:
        self.config, self.layout = config, layout or Layout(config)
        self.model = blueprint(config.model, symbols)
        self.optimizer = make_optimizer(config.optimizer, config.train.updates)
        train, devices = config.train, self.layout.mesh.size
        at_once = devices * (train.microbatch_tokens or train.batch_tokens)
        self.microbatches = -(-train.batch_tokens // at_once)

    def fitted_rows(self, rows: int) -> int:
        """With enough empty rows for every device and microbatch to get as many as the next."""
        return rows + -rows % (self.layout.mesh.size * self.microbatches)

    def state_shapes(self) -> TrainState:
        """With their shardings."""
        weights = weights_of(self.model)
        return self.layout.placed(TrainState(weights, jax.eval_shape(self.optimizer.init, weights)))

    def initial_state(self) -> TrainState:
        def initialise() -> TrainState:
            model = Transformer(self.config.model, self.model.symbols, rngs=nnx.Rngs(self._key(0)))
            return TrainState(weights_of(model), self.optimizer.init(weights_of(model)))

        return jax.jit(initialise, out_shardings=self.layout.shardings(self.state_shapes()))()

    def trace(self, shapes: tuple[tuple[int, ...], ...]) -> jax.stages.Traced:
        """`(state, batch, updates done, signals) -> (state, tallies)`, for a batch of these shapes.

        `signals` has a number for each device. The largest comes back as the tally `signal`, which
        lets hosts agree on when to stop. The state is donated.
        """
        state, layout = self.state_shapes(), self.layout
        rows = partial(jax.ShapeDtypeStruct, dtype=jnp.int32, sharding=layout.rows)
        done = jax.ShapeDtypeStruct((), jnp.int32, sharding=layout.everywhere)
        results = (layout.shardings(state), layout.everywhere)
        update = jax.jit(self._update, donate_argnums=0, out_shardings=results)
        batch: Any = map(rows, shapes)
        return update.trace(state, Batch(*batch), done, rows((layout.mesh.size,)))

    def gradients(self, weights: Weights, batch: Batch, done: Number) -> tuple[Weights, Tallies]:
        """Those of the whole batch, however many devices and microbatches share it."""
        specs = self.layout.specs(weights)

        def on_device(weights: Weights, batch: Batch, done: Number) -> tuple[Weights, Tallies]:
            passes = self._one_pass if self.microbatches == 1 else self._two_passes
            gradients, sums, counts = passes(weights, batch, done)
            loss, terms = pooled_loss(sums, self.config.loss, done)
            tallies = {"loss": loss, **terms, **jax.lax.psum(counts, AXES)}
            return sum_gradients(gradients, specs), tallies

        return self.layout.on_each_device(
            on_device, weights, inputs=(ROWS, EVERYWHERE), results=(specs, EVERYWHERE)
        )(weights, batch, done)

    def hints(self, source: Int[Array, "batch length"]) -> Int[Array, "batch length bits"] | None:
        """The targets of the hint loss, if it is on."""
        find = self.model.symbols.hints
        return find(source) if self.config.loss.hint_weight and find else None

    def _update(
        self, state: TrainState, batch: Batch, done: Number, signals: Int[Array, " devices"]
    ) -> tuple[TrainState, Tallies]:
        gradients, tallies = self.gradients(state.weights, batch, done)
        changes, optimizer = self.optimizer.update(gradients, state.optimizer, state.weights)
        weights = optax.apply_updates(state.weights, changes)
        return TrainState(weights, optimizer), tallies | {
            "weight_norm": optax.tree.norm(weights),
            "gradient_norm": optax.tree.norm(gradients),
            "learning_rate": learning_rate(self.config.optimizer, self.config.train.updates, done),
            "signal": signals.max(),
        }

    # MIM is no mean over tokens, so the losses of a batch's parts do not add up to its own. It is
    # a function of sums, though. Each part is differentiated through its share of those sums, with
    # the slope that the loss has at their totals.

    def _one_pass(
        self, weights: Weights, batch: Batch, done: Number
    ) -> tuple[Weights, Sums, Tallies]:
        forward = partial(self._forward, batch=batch, done=done, part=0)
        sums, pull_back, counts = jax.vjp(forward, weights, has_aux=True)
        totals = jax.lax.psum(sums, AXES)
        return pull_back(self._slope(totals, done))[0], totals, counts

    def _two_passes(
        self, weights: Weights, batch: Batch, done: Number
    ) -> tuple[Weights, Sums, Tallies]:
        """The compiler keeps only as much of the first pass as the slope depends on."""
        parts = jax.tree.map(lambda x: x.reshape(self.microbatches, -1, x.shape[1]), batch)
        sums, _ = _sum_over(lambda batch, part: self._forward(weights, batch, done, part), parts)
        slope = self._slope(jax.lax.psum(sums, AXES), done)

        def both_ways(batch: Batch, part: Number) -> tuple[Weights, Sums, Tallies]:
            forward = partial(self._forward, batch=batch, done=done, part=part)
            sums, pull_back, counts = jax.vjp(forward, weights, has_aux=True)
            return pull_back(slope)[0], sums, counts

        gradients, sums, counts = _sum_over(both_ways, parts)
        return gradients, jax.lax.psum(sums, AXES), counts

    def _forward(
        self, weights: Weights, batch: Batch, done: Number, part: Number | int
    ) -> tuple[Sums, Tallies]:
        share = jax.lax.axis_index(AXES) * self.microbatches + part
        key = jax.random.fold_in(self._key(done + 1), share)
        model, (source, target) = with_weights(self.model, weights), map(jnp.asarray, batch)
        output = model(source, target, key=key, kernels=self.layout.kernels)
        sums = add_up(output, target, self.config.loss, self.hints(source))
        return sums, count(model, output, target)

    def _slope(self, totals: Sums, done: Number) -> Sums:
        return jax.grad(lambda sums: pooled_loss(sums, self.config.loss, done)[0])(totals)

    def _key(self, number: Number | int) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.key(self.config.train.seed), number)


def _sum_over(function: Callable[[Batch, Number], PyTree], parts: Batch) -> Any:
    function = jax.jit(function)  # So that finding its shapes does not trace it again.
    inputs = (parts, jnp.arange(len(parts.source)))
    zeros = optax.tree.zeros_like(function.eval_shape(*jax.tree.map(lambda x: x[0], inputs)))
    return jax.lax.scan(lambda sums, x: (optax.tree.add(sums, function(*x)), None), zeros, inputs)[
        0
    ]
