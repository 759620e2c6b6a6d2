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

from sut.masks import own_masks, read_pattern


def _absolute(path: str) -> str:
    """A run stores its config, and must find its data from any folder."""
    return str(Path(path).expanduser().resolve())


def _all_absolute(paths: str) -> str:
    resolved = [_absolute(path.strip()) for path in paths.split(",")]
    if any("," in path for path in resolved):
        raise ValueError("Commas separate the paths, so rename the folder that has one in its name")
    return ",".join(resolved)


Rate = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
AbsolutePath = Annotated[str, AfterValidator(_absolute)]
AbsolutePaths = Annotated[str, AfterValidator(_all_absolute)]
Language = Annotated[str, Field(pattern=r"^[\w-]+$")]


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
    pattern: Annotated[str, AfterValidator(read_pattern)] = "dense"
    pattern_width: Annotated[int, Field(gt=0, le=8192)] = 8
    pattern_seed: Seed = 0
    combine: Literal["turns", "union", "heads"] = "turns"
    normaliser: Literal["softmax", "hardmax", "sparsemax"] = "softmax"

    @property
    def reach(self) -> int | None:
        """How far a token sees to each side, in the patterns that skip their work."""
        return self.pattern_width if self.pattern in ("local", "star") else None

    @property
    def most_tokens(self) -> int | None:
        """A user's own masks cover only so many."""
        masks = own_masks(self.pattern)
        return None if masks is None else masks.shape[1]

    @model_validator(mode="after")
    def _a_head_for_each_mask(self) -> Self:
        own = own_masks(self.pattern)
        count = 1 + (self.pattern in ("strided", "fixed")) if own is None else len(own)
        if self.combine == "heads" and self.heads < count:
            raise ValueError(
                f"combine=heads needs a head for each of {count} masks, and there are "
                f"{self.heads}. Add heads, or choose turns or union"
            )
        return self


class FeedForwardConfig(ExpertsConfig):
    hidden: PositiveInt = 256


class ModelConfig(Section):
    layout: Literal["encoder-decoder", "classifier", "tagger", "decoder"] = "encoder-decoder"
    causal: bool = False
    width: PositiveInt = 128
    steps: PositiveInt = 6
    log_steps: bool = False
    opening: NonNegativeInt = 0
    group: PositiveInt = 1
    closing: NonNegativeInt = 0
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
    kernels: Literal["auto", "native", "tiled", "pallas", "megablox", "reference"] = "auto"
    dtype: Literal["float32", "bfloat16"] = "float32"
    remat: bool = False

    @property
    def layers(self) -> int:
        """The most blocks that a token passes in one stack."""
        return self.opening + self.steps * self.group + self.closing

    @property
    def stacks(self) -> dict[str, bool]:
        """The name of each, and whether it is causal."""
        encoder = {} if self.layout == "decoder" else {"encoder": self.causal}
        return encoder | ({"decoder": True} if self.layout.endswith("decoder") else {})

    @model_validator(mode="after")
    def _only_a_tied_model_has_a_loop(self) -> Self:
        if self.halting and not self.tied:
            raise ValueError("tied=false leaves no loop to halt. Set model.halting=false as well")
        if not self.tied and (self.log_steps or self.layers != self.steps):
            raise ValueError(
                "tied=false gives each step a block of its own. "
                "Leave out model.opening, group, closing and log_steps"
            )
        if self.causal and self.layout == "classifier":
            raise ValueError("causal=true would hide the input from a classifier. Set it to false")
        return self


_TEXT_KEYS = "vocabulary_size vocabulary_pairs max_train_length cache"
_PAIR_KEYS = f"{_TEXT_KEYS} max_ratio tfds_dir archives"
_GENERATOR_KEYS = "generated_pairs seed generated_tests"
_TASK_KEYS = {
    "logic": f"path split notation {_GENERATOR_KEYS} augment",
    "translation": f"train valid test source_lang target_lang dataset {_PAIR_KEYS}",
    "cfq": f"path split {_PAIR_KEYS}",
    "language": f"train valid test {_TEXT_KEYS}",
    "copy": f"length symbols {_GENERATOR_KEYS}",
    "automaton": f"path length test_length {_GENERATOR_KEYS}",
    "connectivity": f"length test_length symbols {_GENERATOR_KEYS}",
}
HINT_BITS = 32  # The features that `loss.hint_weight` reads as logits.
_TASK_LAYOUTS = {
    "logic": ("encoder-decoder", "classifier", "decoder"),
    "translation": ("encoder-decoder", "decoder"),
    "cfq": ("encoder-decoder", "decoder"),
    "language": ("decoder",),
    "copy": ("tagger",),
    "automaton": ("tagger",),
    "connectivity": ("classifier",),
}


class DataConfig(Section):
    task: Literal[
        "logic", "translation", "cfq", "language", "copy", "automaton", "connectivity"
    ] = "logic"
    path: AbsolutePath | None = None
    split: Literal["A", "B", "C", "mcd1", "mcd2", "mcd3"] | None = None
    max_length: Annotated[int, Field(gt=0, le=8192)] = 512
    # Logic.
    notation: Literal["brackets", "prefix"] = "brackets"
    generated_pairs: Annotated[int, Field(ge=1000, le=10_000_000)] = 500_000
    seed: Seed = 0
    generated_tests: PositiveInt | None = None
    augment: bool = False
    # The synthetic tasks.
    length: Annotated[int, Field(ge=2, le=4096)] = 16
    test_length: Annotated[int, Field(ge=2, le=4096)] | None = None
    symbols: Annotated[int, Field(ge=2, le=4096)] = 32
    # Translation.
    train: AbsolutePaths | None = None
    valid: AbsolutePath | None = None
    test: AbsolutePath | None = None
    source_lang: Language = "en"
    target_lang: Language = "de"
    dataset: Literal["wmt14_translate/de-en"] | None = None
    # Translation and CFQ.
    vocabulary_size: Annotated[int, Field(ge=300, le=2**16)] = 8000
    vocabulary_pairs: PositiveInt = 1_000_000
    max_train_length: Annotated[int, Field(gt=1, le=8192)] = 256
    max_ratio: Annotated[float, Field(ge=1)] | None = None
    cache: AbsolutePath | None = None
    tfds_dir: AbsolutePath | None = None
    archives: AbsolutePath | None = None

    @model_validator(mode="after")
    def _keys_of_the_task(self) -> Self:
        keys = ["max_length", *_TASK_KEYS[self.task].split()]
        for key, value in self.model_dump(exclude_defaults=True, exclude={"task", *keys}).items():
            raise ValueError(
                f"{key}={value} means nothing to {self.task}. Its data keys are: {', '.join(keys)}"
            )
        splits = ("A", "B", "C") if self.task == "logic" else ("mcd1", "mcd2", "mcd3")
        if self.split not in (None, *splits):
            raise ValueError(
                f"split={self.split} is not a split of {self.task}. Choose from {', '.join(splits)}"
            )
        return self


class LossConfig(Section):
    label_smoothing: Rate = 0.0
    mim_weight: NonNegativeFloat = 0.01
    switch_weight: NonNegativeFloat = 0.0
    act_weight: NonNegativeFloat = 0.001
    act_warmup: NonNegativeInt = 0
    hint_weight: NonNegativeFloat = 0.0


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
    microbatch_tokens: PositiveInt | None = None
    buckets: PositiveInt = 3
    curriculum: NonNegativeInt = 0
    log_every: PositiveInt = 100
    validate_every: PositiveInt = 1000
    validation_examples: PositiveInt | None = None
    checkpoint_every: PositiveInt = 1000
    keep_best: PositiveInt = 1
    profile_after: NonNegativeInt | None = None
    profile_updates: PositiveInt = 5


class DecodeConfig(Section):
    beam: Annotated[int, Field(gt=0, le=256)] = 4
    length_penalty: Annotated[float, Field(ge=0, le=5)] = 1.0
    length_ratio: NonNegativeFloat = 2.0
    length_extra: PositiveInt = 10


class EvalConfig(Section):
    batch_tokens: PositiveInt = 4096
    checkpoint: Literal["best", "latest"] = "best"
    average: PositiveInt = 1


class MeshConfig(Section):
    data: PositiveInt | None = None
    fsdp: PositiveInt = 1
    expert: PositiveInt = 1


class Config(Section):
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    decode: DecodeConfig = DecodeConfig()
    eval: EvalConfig = EvalConfig()
    mesh: MeshConfig = MeshConfig()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.model.layout not in (layouts := _TASK_LAYOUTS[self.data.task]):
            raise ValueError(
                f"model.layout={self.model.layout} cannot do {self.data.task}. "
                f"Use {' or '.join(layouts)}"
            )
        if self.data.task != "logic" and self.model.segment_embedding:
            raise ValueError("model.segment_embedding=true is for logic alone. Set it to false")
        readable = self.data.notation == "prefix" and "encoder" in self.model.stacks
        if self.loss.hint_weight and not (readable and self.model.width > HINT_BITS):
            raise ValueError(
                "loss.hint_weight needs logic with data.notation=prefix, an encoder, and a "
                f"model.width above {HINT_BITS}. Set those, or set it to 0"
            )
        if self.eval.average > self.train.keep_best:
            raise ValueError(
                f"eval.average={self.eval.average} is more than the {self.train.keep_best} best "
                "checkpoints that train.keep_best keeps. Lower it"
            )
        return self
