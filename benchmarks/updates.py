"""Real training updates, with dropout and the optimiser, on random weights and tokens."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from benchmarks.timing import Case
from benchmarks.workloads import Options, StackDepths, Workload
from sut.config.files import load_config
from sut.data.batching import Batch
from sut.model.transformer import Ids
from sut.model.weights import weights_of
from sut.training.step import TrainStep
from sut.training.train_state import TrainState


class Update:
    """One program, which takes the weights of `workload` with any halting bias."""

    def __init__(self, preset: str, batch: tuple[int, int], options: Options, *more: str) -> None:
        self.workload = Workload.of(preset, batch, options, *more)
        one_pass = [f"train.batch_tokens={self.workload.ids.size}", "train.microbatch_tokens=null"]
        settings = [
            f"model.dtype={options.dtype}",
            "model.halting_bias=0",
            "mesh.data=1",
            *one_pass,
        ]
        config = load_config(preset, [*settings, *options.overrides, *more])
        self.step = TrainStep(config, self.workload.model.symbols)
        self.optimizer = jax.jit(self.step.optimizer.init)(weights_of(self.workload.model))

    def case(self, workload: Workload | None = None) -> Case:
        model, ids = workload or self.workload
        return Case(self._update, (TrainState(weights_of(model), self.optimizer), ids))

    def _update(self, state: TrainState, ids: Ids) -> tuple[TrainState, Array, StackDepths]:
        """The new state, the MACs, and each stack's mean depth."""
        model = self.step.model
        source = ids[:, :1] if model.config.layout == "decoder" else ids
        batch = Batch(source, ids[:, : model.target_length(ids.shape[1])])  # type: ignore[arg-type]
        state, metrics = self.step.update(state, batch, jnp.ones((), int), jnp.zeros(1, int))
        counts = {name: metrics[f"depths/{name}"] for name in model.config.stacks}
        steps = jnp.arange(1, model.config.steps + 1)
        return state, metrics["macs"], {name: n @ steps / n.sum() for name, n in counts.items()}
