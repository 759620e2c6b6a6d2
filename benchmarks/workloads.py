"""The models, inputs and programs that the benchmarks share. Weights are random."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from benchmarks.timing import Case, Timer
from sut.config import LossConfig
from sut.config.files import load_config
from sut.model import Stack, Transformer
from sut.model.block import States
from sut.model.cost import components
from sut.model.transformer import Ids
from sut.model.weights import abstract_model, weights_of, with_weights
from sut.tasks import make_task
from sut.training.losses import mim, total_loss

StackDepths = dict[str, Array]
NEVER_HALTS = -50.0
WMT_BATCH, LOGIC_BATCH = (64, 32), (128, 40)


class Options(NamedTuple):
    dtype: str = "float32"
    tokens: int | None = None  # In place of the benchmark's own batch.
    overrides: Sequence[str] = ()  # Of each model's config.
    run: str | None = None
    out: Path = Path("gpu-benchmark")  # For the results and the profile of `gpu`.

    def batch(self, usual: tuple[int, int]) -> tuple[int, int]:
        """Rows and their length. The rows stay as long as `tokens` allows."""
        length = min(usual[1], self.tokens or usual[1])
        return self.tokens // length if self.tokens else usual[0], length


class Workload(NamedTuple):
    model: Transformer
    ids: Ids  # Both the source and the target. No row is padded.

    @classmethod
    def of(cls, preset: str, batch: tuple[int, int], options: Options, *overrides: str) -> Self:
        """With halting on, if the model has it, but no token halted."""
        settings = ["model.dropout=0", f"model.dtype={options.dtype}", "model.halting_bias=0"]
        config = load_config(preset, [*settings, *overrides, *options.overrides])
        symbols = make_task(config).symbols
        rng, model = np.random.default_rng(0), abstract_model(config.model, symbols)
        weights = {name: _drawn(name, x.shape, rng) for name, x in weights_of(model).items()}
        ids = jnp.asarray(rng.integers(symbols.size, size=options.batch(batch)), jnp.int32)
        return cls(with_weights(model, jax.device_put(weights)), ids).biased(NEVER_HALTS)

    def biased(self, bias: float) -> Self:
        """One hidden unit of each halting head becomes a constant, so nothing is recompiled."""
        weights = weights_of(self.model)
        for head in (
            n.removesuffix("out.kernel") for n in weights if n.endswith("head.out.kernel")
        ):
            for name, place, value in [
                ("hidden.kernel", np.s_[:, 0], 0),
                ("hidden.bias", 0, 10),
                ("out.kernel", 0, np.array([0, bias / 10])),
            ]:
                weights[head + name] = weights[head + name].at[place].set(value)
        return self._replace(model=with_weights(self.model, weights))

    def half_halted(self, program: Callable[[Self], Case], timer: Timer) -> Self:
        return self.biased_to_half(lambda trial: timer.call(program(trial))[-1])

    def biased_to_half(self, depths_of: Callable[[Self], Any]) -> Self:
        """So that half of the token-steps are skipped, to within 1% if that can be."""
        low, high = (-6.0, -0.5), (14.0, 0.35)  # Biases, with about the error that each gives.
        for _ in range(10):
            bias = (low[0] * high[1] - high[0] * low[1]) / (high[1] - low[1])
            trial = self.biased(bias)
            if abs(error := self.steps_skipped(depths_of(trial)) - 0.5) < 0.01:
                break
            # The Illinois rule: halving the error of the end that stays keeps it from stalling.
            if error > 0:
                low, high = (low[0], low[1] / 2), (bias, error)
            else:
                low, high = (bias, error), (high[0], high[1] / 2)
        return trial

    def fastest(self, program: Callable[[Self], Case], timer: Timer) -> Self:
        """For a dense baseline: on our back end or as plain XLA, whichever a trial finds faster."""
        config = self.model.config.model_copy(update={"kernels": "reference"})
        plain = with_weights(abstract_model(config, self.model.symbols), weights_of(self.model))
        return min(self, self._replace(model=plain), key=lambda w: timer.trial(program(w)))

    def steps_skipped(self, depths: StackDepths) -> float:
        every = np.concatenate([np.ravel(depth) for depth in depths.values()])
        return float(1 - every[every > 0].mean() / self.model.config.steps)

    def macs(self, depths: StackDepths) -> int:
        """An encoder alone is counted without the output layer."""
        wide = {name: np.asarray(depth, np.int64) for name, depth in depths.items()}
        parts = components(self.model.config, self.model.symbols, wide)
        return int(sum(parts.values()) - ("decoder" not in depths) * parts["output_layer"])

    def describe(self) -> dict[str, Any]:
        rows, length = self.ids.shape
        return {"rows": rows, "length": length, **self.model.config.model_dump()}

    # Each of these programs gives its depths last.

    def encode(self) -> Case:
        return Case(_encode, (self.model.encoder, *self._embedded()))

    def train_encoder(self) -> Case:
        return Case(_train_encoder, (self.model.encoder, *self._embedded()))

    def train_whole(self) -> Case:
        return Case(_train_whole, (self.model, self.ids))

    def _embedded(self) -> tuple[States, Array]:
        return _embed(self.model, self.ids), self.ids >= 0


_embed = jax.jit(Transformer.embed)


def _drawn(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """At the scales of a new model, but for the halting head, whose logits are to vary by token."""
    if name.endswith(("bias", "scale")):
        return np.full(shape, name.endswith("scale"), np.float32)
    inputs = shape[-2] if name.endswith("kernel") else shape[-1] if "embedding" in name else 1
    return rng.standard_normal(shape, np.float32) * inputs**-0.5


def _encode(encoder: Stack, x: States, mask: Array) -> tuple[States, StackDepths]:
    output = encoder(x, mask)
    return output.states, {"encoder": output.depth}


def _train_encoder(encoder: Stack, x: States, mask: Array) -> tuple[PyTree, StackDepths]:
    def loss(encoder: Stack, inputs: States) -> tuple[Array, StackDepths]:
        output = encoder(inputs, mask)
        regularisers = sum(map(mim, output.usage.values()), output.remaining.mean())
        return (output.states * x).mean() + regularisers, {"encoder": output.depth}

    return jax.grad(loss, (0, 1), has_aux=True)(encoder, x)


def _train_whole(model: Transformer, ids: Ids) -> tuple[PyTree, StackDepths]:
    def loss(model: Transformer) -> tuple[Array, StackDepths]:
        output = model(ids, ids, key=jax.random.key(0))
        depths = {name: stack.depth for name, stack in output.stacks.items()}
        return total_loss(output, ids, LossConfig(label_smoothing=0.1), 0)[0], depths

    return jax.grad(loss, has_aux=True)(model)
