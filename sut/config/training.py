"""The `loss`, `optimizer` and `train` keys."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from sut.config.choices import Chooses, SectionWithParts
from sut.config.limits import MAX_INT32, Rate, Seed
from sut.config.section import (
    absolute_path_or_url,
    option,
)
from sut.defaults import SHIPPED_MODELS


def _model_name(name: str) -> str:
    return (
        name if name in SHIPPED_MODELS and not Path(name).exists() else absolute_path_or_url(name)
    )


ModelName = Annotated[str, AfterValidator(_model_name)]


class LossConfig(SectionWithParts):
    label_smoothing: Rate = option(0.0)
    balance: Literal["mim", "bias"] = option(
        "mim", "How experts are balanced. A bias needs no loss."
    )
    bias_rate: NonNegativeFloat = option(0.01, "How far an update moves each selection bias.")
    mim_weight: NonNegativeFloat = option(0.01, "For the mutual-information loss.")
    switch_weight: NonNegativeFloat = option(0.0, "For the Switch Transformer's balance loss.")
    act_weight: NonNegativeFloat = option(0.001, "For the halting cost, such as expected depth.")
    act_target: PositiveFloat | None = option(None, "Charge the squared distance from this cost.")
    act_warmup: NonNegativeInt = option(0, "Updates over which that weight grows.", le=MAX_INT32)
    hint_weight: NonNegativeFloat = option(0.0, "For the loss on logic's subformulas.")
    extra: Annotated[tuple[str, ...], Chooses("extra loss")] = option(())


class OptimizerConfig(SectionWithParts):
    name: Annotated[str, Chooses("optimizer")] = option(
        "adam", "Muon takes the hidden matrices, and Adam the rest.", resume=False
    )
    learning_rate: PositiveFloat = option(7e-4, "The peak.")
    schedule: Literal["inverse-sqrt", "linear", "cosine", "constant", "wsd"] = option(
        "inverse-sqrt", "`linear`, `cosine` and `wsd` end at 0."
    )
    decay_share: PositiveFloat = option(
        0.2, "The share of the updates in which `wsd` decays.", lt=1
    )
    warmup: NonNegativeInt = option(4000, "In updates.", le=MAX_INT32)
    beta1: Rate = option(0.9, "Also Muon's momentum.")
    beta2: Rate = option(0.98)
    epsilon: PositiveFloat = option(1e-9)
    weight_decay: NonNegativeFloat = option(0.0, "Decoupled, on matrices only.")
    clip_norm: PositiveFloat | None = option(1.0, "Maximum global gradient norm.")


class TrainConfig(SectionWithParts):
    updates: PositiveInt = option(100_000, "Raise it to continue a finished run.", le=MAX_INT32)
    # Of these two, the one that is set later wins, so a stored config must list this one second.
    epochs: PositiveFloat | None = option(None, "In place of `train.updates`.", le=1_000_000)
    init_from: ModelName | None = option(None, "A run or export to fine-tune.", resume=False)
    freeze: tuple[str, ...] = option((), "Patterns of weights that stay fixed.", resume=False)
    ema: Rate | None = option(None, "The decay of an average of the weights.", resume=False)
    seed: Seed = option(0, "For weights, batches, dropout and all other draws.", resume=False)
    batch_tokens: PositiveInt = option(
        4096, "Batch size per side, over all devices, with padding.", le=MAX_INT32
    )
    microbatch_tokens: PositiveInt | None = option(
        None, "Tokens per device at once, for gradient accumulation."
    )
    buckets: PositiveInt = option(3, "Batch shapes, each compiled once.", le=2**16)
    curriculum: NonNegativeInt = option(
        0, "Updates to grow from the shortest 5% of examples to all."
    )
    depth: Annotated[str, Chooses("depth sampler")] = option("fixed", "Steps in each update.")
    backprop_steps: PositiveInt | None = option(None, "Backpropagate through only the last steps.")
    segment_steps: PositiveInt | None = option(
        None, "Steps in an update, whose last state the next update goes on from.", le=2**16
    )
    segments: PositiveInt = option(16, "Maximum such updates for one example.", le=2**16)
    log_every: PositiveInt = option(100, "In updates.")
    validate_every: PositiveInt = option(1000, "In updates, and at the end.")
    validation_examples: PositiveInt | None = option(
        None, "Maximum, evenly spaced. A resume needs the same examples."
    )
    checkpoint_every: PositiveInt = option(1000, "In updates.")
    keep_best: PositiveInt = option(1, "Best checkpoints kept beside the latest.")
    best_metric: str | None = option(
        None,
        "Ranks them. Unset, teacher-forced accuracy for logic, CFQ and tables, else the loss.",
        resume=False,
    )
    patience: PositiveInt | None = option(None, "Stop after this many validations without a best.")
    profile_after: NonNegativeInt | None = option(None, "Start the profiler after this update.")
    profile_updates: PositiveInt = option(5, "Updates to profile.")
    trackers: Annotated[tuple[str, ...], Chooses("tracker")] = option(("tensorboard",))
