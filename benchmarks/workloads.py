"""The models, inputs and programs that the benchmarks share. Weights are random."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PyTree

from benchmarks.timing import Case
from sut.config import LossConfig
from sut.config_files import load_config
from sut.inference.cost import components
from sut.model import Stack, Transformer
from sut.model.block import States
from sut.model.transformer import Ids
from sut.model.weights import weights_of, with_weights
from sut.tasks import make_task
from sut.training.losses import mim, total_loss

StackDepths = dict[str, Array]
NEVER_HALTS = -50.0
LOGIT_SPREAD = 15  # Times the halting head's first weights, for logits about 1.5 apart.


class Options(NamedTuple):
    repeats: int = 9
    dtype: str = "float32"
    tokens: int | None = None  # In place of the benchmark's own batch.
    overrides: Sequence[str] = ()  # Of each model's config.
    run: str | None = None


class Workload(NamedTuple):
    model: Transformer
    ids: Ids  # Both the source and the target. No row is padded.

    @classmethod
    def of(
        cls, preset: str, rows: int, length: int, options: Options, *overrides: str
    ) -> "Workload":
        """With halting on, if the model has it, but no token halted."""
        settings = ["model.dropout=0", f"model.dtype={options.dtype}", "model.halting_bias=0"]
        config = load_config(preset, [*settings, *overrides, *options.overrides])
        symbols = make_task(config).symbols
        rng = np.random.default_rng(0)
        model = jax.jit(lambda: Transformer(config.model, symbols, rngs=nnx.Rngs(0)))()
        rows = max(1, options.tokens // length) if options.tokens else rows
        ids = jnp.asarray(rng.integers(symbols.size, size=(rows, length)), jnp.int32)
        return cls(model, ids).biased(NEVER_HALTS)

    def biased(self, bias: float) -> Self:
        """One hidden unit of each halting head becomes a constant, so nothing is recompiled."""
        weights = weights_of(self.model)
        for head in (
            n.removesuffix("out.kernel") for n in weights if n.endswith("head.out.kernel")
        ):
            hidden, out = weights[f"{head}hidden.kernel"], weights[f"{head}out.kernel"]
            spread = out * (LOGIT_SPREAD * 0.1 * len(out) ** -0.5 / out[1:].std())
            weights[f"{head}hidden.kernel"] = hidden.at[:, 0].set(0)
            weights[f"{head}hidden.bias"] = weights[f"{head}hidden.bias"].at[0].set(10)
            weights[f"{head}out.kernel"] = spread.at[0].set(jnp.array([0, bias / 10]))
        return self._replace(model=with_weights(self.model, weights))

    def half_halted(self, depths: Callable[[Self], StackDepths]) -> Self:
        """Biased so that half of the token-steps in `depths` are skipped, to within 1%."""
        low, high = -4.0, 12.0
        for _ in range(12):
            trial = self.biased((low + high) / 2)
            if abs(error := self.steps_skipped(depths(trial)) - 0.5) < 0.01:
                break
            low, high = (low, (low + high) / 2) if error > 0 else ((low + high) / 2, high)
        return trial

    def steps_skipped(self, depths: StackDepths) -> float:
        every = np.concatenate([np.ravel(depth) for depth in depths.values()])
        return float(1 - every.mean() / self.model.config.steps)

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

    def run_whole(self) -> Case:
        return Case(_run_whole, (self.model, self.ids))

    def train_whole(self) -> Case:
        return Case(_train_whole, (self.model, self.ids))

    def _embedded(self) -> tuple[States, Array]:
        return self.model.embed(self.ids), self.ids >= 0


def _encode(encoder: Stack, x: States, mask: Array) -> tuple[States, StackDepths]:
    output = encoder(x, mask)
    return output.states, {"encoder": output.depth}


def _train_encoder(encoder: Stack, x: States, mask: Array) -> tuple[PyTree, StackDepths]:
    def loss(encoder: Stack, inputs: States) -> tuple[Array, StackDepths]:
        output = encoder(inputs, mask)
        regularisers = sum(map(mim, output.usage.values()), output.remaining.mean())
        return (output.states * x).mean() + regularisers, {"encoder": output.depth}

    return jax.grad(loss, (0, 1), has_aux=True)(encoder, x)


def _run_whole(model: Transformer, ids: Ids) -> tuple[Array, StackDepths]:
    output = model(ids, ids)
    return output.logits, {name: stack.depth for name, stack in output.stacks.items()}


def _train_whole(model: Transformer, ids: Ids) -> tuple[PyTree, StackDepths]:
    def loss(model: Transformer) -> tuple[Array, StackDepths]:
        output = model(ids, ids, key=jax.random.key(0))
        depths = {name: stack.depth for name, stack in output.stacks.items()}
        return total_loss(output, ids, LossConfig(label_smoothing=0.1), 0)[0], depths

    return jax.grad(loss, has_aux=True)(model)
