"""Every setting, with its default and its limits. `docs/configuration.md` explains them."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

Rate = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
# A run stores its config, and must find its data from any folder.
AbsolutePath = Annotated[str, AfterValidator(lambda path: str(Path(path).expanduser().resolve()))]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ExpertsConfig(Section):
    experts: PositiveInt = 1
    top_k: PositiveInt = 1
    sample_last: bool = False

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(
                f"top_k={self.top_k} is more than experts={self.experts}. "
                "Lower top_k or add experts"
            )
        return self


class AttentionConfig(ExpertsConfig):
    heads: PositiveInt = 4
    head_dim: PositiveInt = 32
    window: NonNegativeInt = 8


class FeedForwardConfig(ExpertsConfig):
    hidden: PositiveInt = 256


class ModelConfig(Section):
    layout: Literal["encoder-decoder", "classifier"] = "encoder-decoder"
    width: PositiveInt = 128
    steps: PositiveInt = 6
    tied: bool = True
    halting: bool = True
    threshold: Annotated[float, Field(gt=0, le=1)] = 0.999
    halting_bias: float = 0.0
    norm: Literal["pre", "post"] = "post"
    dropout: Rate = 0.0
    absolute_positions: bool = True
    segment_embedding: bool = False
    attention: AttentionConfig = AttentionConfig()
    feed_forward: FeedForwardConfig = FeedForwardConfig()
    kernels: Literal["auto", "tiled", "pallas", "reference"] = "auto"

    @model_validator(mode="after")
    def _halting_needs_a_loop(self) -> Self:
        if self.halting and not self.tied:
            raise ValueError("tied=false leaves no loop to halt. Set model.halting=false as well")
        return self


class DataConfig(Section):
    task: Literal["logic"] = "logic"
    path: AbsolutePath | None = None
    split: Literal["A", "B", "C"] | None = None
    notation: Literal["brackets", "prefix"] = "brackets"
    max_length: Annotated[int, Field(gt=0, le=8192)] = 512
    generated_pairs: Annotated[int, Field(ge=1000, le=10_000_000)] = 500_000
    seed: Seed = 0
    generated_tests: PositiveInt | None = None
    augment: bool = False


class LossConfig(Section):
    label_smoothing: Rate = 0.0
    mim_weight: NonNegativeFloat = 0.01
    switch_weight: NonNegativeFloat = 0.0
    act_weight: NonNegativeFloat = 0.001
    act_warmup: NonNegativeInt = 0


class OptimizerConfig(Section):
    name: Literal["adam", "muon"] = "adam"
    learning_rate: PositiveFloat = 7e-4
    schedule: Literal["inverse-sqrt", "linear", "cosine", "constant"] = "inverse-sqrt"
    warmup: NonNegativeInt = 4000
    beta1: Rate = 0.9
    beta2: Rate = 0.98
    epsilon: PositiveFloat = 1e-9
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = 1.0


class TrainConfig(Section):
    updates: Annotated[int, Field(gt=0, lt=2**31)] = 100_000
    seed: Seed = 0
    batch_tokens: PositiveInt = 4096
    buckets: PositiveInt = 3
    curriculum: NonNegativeInt = 0
    log_every: PositiveInt = 100
    validate_every: PositiveInt = 1000
    validation_examples: PositiveInt | None = None
    checkpoint_every: PositiveInt = 1000


class EvalConfig(Section):
    batch_tokens: PositiveInt = 4096
    checkpoint: Literal["best", "latest"] = "best"


class Config(Section):
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
