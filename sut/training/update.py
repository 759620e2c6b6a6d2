"""One update of the weights, as a compiled function."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Int

from sut.config import Config
from sut.data.batching import Batch
from sut.model import PADDING, ModelOutput, Symbols, Transformer
from sut.model.dropout import Key
from sut.model.weights import Weights, blueprint, weights_of, with_weights
from sut.training.losses import Scalar, total_loss
from sut.training.optimizer import learning_rate, make_optimizer

# Sums over one batch, which a logging window adds up. See `metrics.Window`.
Tallies = dict[str, Array]


class TrainState(NamedTuple):
    weights: Weights
    optimizer: optax.OptState


class Updater:
    def __init__(self, config: Config, symbols: Symbols) -> None:
        self.config = config
        self.model = blueprint(config.model, symbols)
        self.optimizer = make_optimizer(config.optimizer, config.train.updates)
        self.update = jax.jit(self._update, donate_argnames="state")

    def initial_state(self) -> TrainState:
        @jax.jit  # One program compiles sooner than one for each shape of weight.
        def initialise(key: Key) -> TrainState:
            model = Transformer(self.config.model, self.model.symbols, rngs=nnx.Rngs(key))
            return TrainState(weights_of(model), self.optimizer.init(weights_of(model)))

        return initialise(self._key(0))

    def state_shapes(self) -> TrainState:
        weights = weights_of(self.model)
        return TrainState(weights, jax.eval_shape(self.optimizer.init, weights))

    def loss(
        self, weights: Weights, batch: Batch, done: Int[Array, ""] | int
    ) -> tuple[Scalar, Tallies]:
        source, target = jnp.asarray(batch.source), jnp.asarray(batch.target)
        output = with_weights(self.model, weights)(source, target, key=self._key(done + 1))
        loss, terms = total_loss(output, target, self.config.loss, done)
        return loss, {"loss": loss, **terms, **_count(output, target, self.config.model.steps)}

    def _update(
        self, state: TrainState, batch: Batch, done: Int[Array, ""]
    ) -> tuple[TrainState, Tallies]:
        gradients, tallies = jax.grad(self.loss, has_aux=True)(state.weights, batch, done)
        changes, optimizer = self.optimizer.update(gradients, state.optimizer, state.weights)
        weights = optax.apply_updates(state.weights, changes)
        tallies["weight_norm"] = optax.tree.norm(weights)
        tallies["gradient_norm"] = optax.tree.norm(gradients)
        tallies["learning_rate"] = learning_rate(
            self.config.optimizer, self.config.train.updates, done
        )
        return TrainState(weights, optimizer), tallies

    def _key(self, number: Int[Array, ""] | int) -> Key:
        return jax.random.fold_in(jax.random.key(self.config.train.seed), number)


def _count(output: ModelOutput, target: Int[Array, "batch length"], steps: int) -> Tallies:
    real, picked = target != PADDING, jnp.take_along_axis(output.logits, target[..., None], -1)
    # A maximum costs XLA far less than an argmax.
    correct = real & (picked[..., 0] >= output.logits.max(-1))
    tallies = {"targets": real.sum(), "correct": correct.sum()}
    for name, stack in output.stacks.items():
        tallies[f"depths/{name}"] = (
            stack.depth[..., None] == jnp.arange(1, steps + 1)[None, None]
        ).sum((0, 1))
        for router, usage in stack.usage.items():
            tallies[f"load/{name}/{router}"] = usage.load.sum(0)
    return tallies
