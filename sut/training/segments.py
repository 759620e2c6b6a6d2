"""Deep supervision: each update takes a segment of the loop, and the next one goes on from there.

Each row of the batch keeps its example and its state, until its tokens have halted or its time is
up. Only then does it take the example that the next batch has in that row.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from sut.config import Config
from sut.data.batching import Batch
from sut.errors import UserError
from sut.kernels.arrays import select_rows
from sut.model import PADDING, Transformer
from sut.model.depth import LoopState
from sut.model.halting.rules import Halting
from sut.model.transformer import Ids
from sut.model.weights import weights_of, with_weights

_ONE_MASK = ("dense", "local", "star", "random")


class Carry(NamedTuple):
    """What passes from one update to the next. Each array has the rows of the batch first."""

    batch: Batch
    loop: LoopState

    @classmethod
    def shapes(cls, model: Transformer, batch: Batch) -> "Carry":
        """From the shapes of a model and of a batch. Filled with zeros, it carries nothing."""

        def begin(weights: dict[str, Array], source: Ids) -> LoopState:
            whole = with_weights(model, weights)
            halting = whole.encoder.loop.begin(whole.embed(source))
            return LoopState(halting, jnp.zeros(len(source), bool))

        return cls(batch, jax.eval_shape(begin, weights_of(model), batch.source))

    def refilled(self, fresh: Batch) -> Batch:
        """The examples that go on, and those of `fresh` in the other rows."""
        return jax.tree.map(partial(select_rows, self.loop.goes_on), self.batch, fresh)

    @classmethod
    def after(
        cls, model: Transformer, batch: Batch, end: Halting, updates: Int[Array, ""], segments: int
    ) -> "Carry":
        """Once so many updates are done, of which the last took `batch` to `end`."""
        has_halted = model.encoder.loop.has_halted(end, model.config.threshold)
        is_live = (batch.source != PADDING) & ~has_halted
        # The rows' times are up in turn, so that a batch mixes early and late segments.
        has_time = (updates + jnp.arange(len(is_live))) % segments > 0
        return cls(batch, LoopState(end, is_live.any(1) & has_time))


def one_segment(config: Config) -> Config:
    """The config of the model that an update runs."""
    if not (steps := config.train.segment_steps):
        return config
    _check(config)
    return config.model_copy(update={"model": config.model.model_copy(update={"steps": steps})})


def _check(config: Config) -> None:
    model, attention = config.model, config.model.attention
    takes_turns = attention.combine == "turns" and attention.pattern not in _ONE_MASK
    weighs_steps = model.halting and model.part("halting_rule").scores_every_step
    faults = {
        "a loop. Set model.tied=true": not model.tied,
        "an encoder alone. Set model.layout to tagger or classifier": "decoder" in model.stacks,
        "one row for each example. Set model.pair_encoder=joint": model.pair_encoder != "joint",
        "one batch shape. Set train.buckets=1": config.train.buckets > 1,
        "steps that are all alike. Set model.step_embedding=none": model.step_embedding != "none",
        "steps that are all alike. Set model.adapter_rank=0": model.adapter_rank,
        "steps that are all alike. Set model.attention.combine=union": takes_turns,
        "steps that are not counted. Set model.log_steps=false": model.log_steps,
        "one output for each segment. Choose another model.halting_rule": weighs_steps,
    }
    for need in filter(faults.get, faults):
        raise UserError(
            f"train.segment_steps={config.train.segment_steps} needs {need}, "
            "or set train.segment_steps=null."
        )
