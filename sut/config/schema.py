"""Every setting, with its default and its limits. `docs/configuration.md` explains them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from sut.config.choices import Chooses, Choosing
from sut.config.masks import own_masks, read_pattern
from sut.config.section import AbsolutePath, DataPath, Section, located
from sut.defaults import SHIPPED_MODELS


def _all_absolute(paths: str) -> str:
    resolved = [located(path.strip()) for path in paths.split(",") if path.strip()]
    if not resolved:
        raise ValueError("Give at least one path")
    if any("," in path for path in resolved):
        raise ValueError("Commas separate the paths, so rename the folder that has one in its name")
    return ",".join(resolved)


def _model_name(name: str) -> str:
    return name if name in SHIPPED_MODELS and not Path(name).exists() else located(name)


def _separator(text: str) -> str:
    """White space has names, since the command line strips it."""
    if text not in NAMED_SEPARATORS and (len(text) != 1 or text in '"\r\n\0'):
        raise ValueError("Give one character, or tab or space")
    return text


def _stored_back_end(name: object) -> object:
    """Stored configs may name the two back ends that `gpu` replaced."""
    return "gpu" if name in ("pallas", "mosaic") else name


BackEnd = Literal["auto", "native", "tiled", "gpu", "megablox", "reference"]
MAX_LENGTH = 32_768  # Of a row, in tokens.
MAX_NEW_TOKENS = 2**16
NAMED_SEPARATORS = {"tab": "\t", r"\t": "\t", "space": " "}

Rate = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
AbsolutePaths = Annotated[str, AfterValidator(_all_absolute)]
Language = Annotated[str, Field(pattern=r"^[\w-]+$")]
BleuTokenizer = Literal[
    "13a",
    "intl",
    "zh",
    "char",
    "none",
    "ja-mecab",
    "ko-mecab",
    "spm",
    "flores101",
    "flores200",
    "spBLEU-1K",
]


class ExpertsConfig(Choosing):
    experts: PositiveInt = 1
    top_k: PositiveInt = 1
    sample_last: bool = False
    router: Annotated[str, Chooses("router")] = "mlp"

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
    positions: Annotated[str, Chooses("position scheme")] = "relative"
    window: NonNegativeInt = 8
    pattern: Annotated[str, AfterValidator(read_pattern)] = "dense"
    pattern_width: Annotated[int, Field(gt=0, le=MAX_LENGTH)] = 8
    pattern_seed: Seed = 0
    combine: Literal["turns", "union", "heads"] = "turns"
    normaliser: Literal["softmax", "hardmax", "sparsemax"] = "softmax"

    @property
    def reach(self) -> int | None:
        """How far a token sees to each side, in the patterns that skip their work."""
        return self.pattern_width if self.pattern in ("local", "star") else None

    @property
    def max_tokens(self) -> int | None:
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
    activation: Annotated[str, Chooses("activation")] = "gelu"


class ModelConfig(Choosing):
    layout: Literal["encoder-decoder", "classifier", "tagger", "decoder"] = "encoder-decoder"
    causal: bool = False
    width: PositiveInt = 128
    steps: PositiveInt = 6
    log_steps: bool = False
    prelude: NonNegativeInt = 0
    group: PositiveInt = 1
    coda: NonNegativeInt = 0
    tied: bool = True
    halting: bool = True
    halting_rule: Annotated[str, Chooses("halting rule")] = "stick-breaking"
    threshold: Annotated[float, Field(gt=0, le=1)] = 0.999
    halting_bias: float = 0.0
    norm: Literal["pre", "post"] = "post"
    norm_type: Annotated[str, Chooses("norm")] = "layer"
    dropout: Rate = 0.0
    absolute_positions: bool = True
    segment_embedding: bool = False
    injection: Annotated[str, Chooses("injection")] = "none"
    step_embedding: Annotated[str, Chooses("step embedding")] = "none"
    gate: Annotated[str, Chooses("gate")] = "none"
    pair_encoder: Annotated[str, Chooses("pair encoder")] = "joint"
    attention: AttentionConfig = AttentionConfig()
    feed_forward: FeedForwardConfig = FeedForwardConfig()
    kernels: Annotated[BackEnd, BeforeValidator(_stored_back_end)] = "auto"
    dtype: Literal["float32", "bfloat16"] = "float32"
    remat: bool = False

    @property
    def layers(self) -> int:
        """The most blocks that a token passes in one stack."""
        return self.prelude + self.steps * self.group + self.coda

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
                "Leave out model.prelude, group, coda and log_steps"
            )
        if self.causal and self.layout == "classifier":
            raise ValueError("causal=true would hide the input from a classifier. Set it to false")
        return self


class DataConfig(Choosing):
    """Keys that tasks share. Each task lists those that it reads, and refuses the others."""

    task: Annotated[str, Chooses("task")] = "logic"
    path: DataPath | None = None
    split: str | None = None
    max_length: Annotated[int, Field(gt=0, le=MAX_LENGTH)] = 512
    # Logic.
    notation: Literal["brackets", "prefix"] = "brackets"
    generated_pairs: Annotated[int, Field(ge=1000, le=10_000_000)] = 500_000
    seed: Seed = 0
    generated_tests: PositiveInt | None = None
    augment: bool = False
    # The synthetic tasks.
    length: Annotated[int, Field(ge=2, le=MAX_LENGTH)] = 16
    test_length: Annotated[int, Field(ge=2, le=MAX_LENGTH)] | None = None
    symbols: Annotated[int, Field(ge=2, le=4096)] = 32
    # Files of the user's own.
    train: AbsolutePaths | None = None
    valid: DataPath | None = None
    test: DataPath | None = None
    valid_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    # Tables.
    input_field: str | None = None
    target_field: str | None = None
    header: bool | None = None
    separator: Annotated[str, AfterValidator(_separator)] | None = None
    quoted: bool | None = None
    # Running text.
    block_size: Annotated[int, Field(gt=1, le=MAX_LENGTH)] | None = None
    text_field: Annotated[str, Field(min_length=1)] = "text"
    # Translation.
    source_lang: Language = "en"
    target_lang: Language = "de"
    dataset: Literal["wmt14_translate/de-en"] | None = None
    # Any task on text.
    tokenizer: Literal["bpe", "unigram", "word", "char"] | None = None
    vocabulary: DataPath | None = None
    vocabulary_size: Annotated[int, Field(ge=4, le=2**16)] = 8000
    vocabulary_pairs: PositiveInt = 1_000_000
    max_train_length: Annotated[int, Field(gt=1, le=MAX_LENGTH)] = 256
    max_ratio: Annotated[float, Field(ge=1)] | None = None
    cache: AbsolutePath | None = None
    tfds_dir: AbsolutePath | None = None
    archives: AbsolutePath | None = None

    @model_validator(mode="after")
    def _room_for_bytes(self) -> Self:
        if self.vocabulary_size < 300 and self.tokenizer not in ("word", "char"):
            raise ValueError(
                f"vocabulary_size={self.vocabulary_size} leaves no room for the 256 bytes. Raise "
                "it to 300 or more, or set data.tokenizer to word or char"
            )
        return self


class LossConfig(Choosing):
    label_smoothing: Rate = 0.0
    mim_weight: NonNegativeFloat = 0.01
    switch_weight: NonNegativeFloat = 0.0
    act_weight: NonNegativeFloat = 0.001
    act_warmup: NonNegativeInt = 0
    hint_weight: NonNegativeFloat = 0.0
    extra: Annotated[tuple[str, ...], Chooses("extra loss")] = ()


class OptimizerConfig(Choosing):
    name: Annotated[str, Chooses("optimizer")] = "adam"
    learning_rate: PositiveFloat = 7e-4
    schedule: Literal["inverse-sqrt", "linear", "cosine", "constant"] = "inverse-sqrt"
    warmup: NonNegativeInt = 4000
    beta1: Rate = 0.9
    beta2: Rate = 0.98
    epsilon: PositiveFloat = 1e-9
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = 1.0


class TrainConfig(Choosing):
    updates: Annotated[int, Field(gt=0, lt=2**31)] = 100_000
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None  # Stored after it, so that it wins.
    init_from: Annotated[str, AfterValidator(_model_name)] | None = None
    seed: Seed = 0
    batch_tokens: PositiveInt = 4096
    microbatch_tokens: PositiveInt | None = None
    buckets: PositiveInt = 3
    curriculum: NonNegativeInt = 0
    depth: Annotated[str, Chooses("depth sampler")] = "fixed"
    backprop_steps: PositiveInt | None = None
    log_every: PositiveInt = 100
    validate_every: PositiveInt = 1000
    validation_examples: PositiveInt | None = None
    checkpoint_every: PositiveInt = 1000
    keep_best: PositiveInt = 1
    best_metric: str | None = None
    patience: PositiveInt | None = None
    profile_after: NonNegativeInt | None = None
    profile_updates: PositiveInt = 5
    trackers: Annotated[tuple[str, ...], Chooses("tracker")] = ("tensorboard",)


class DecodeConfig(Section):
    beam: Annotated[int, Field(gt=0, le=256)] = 4
    length_penalty: Annotated[float, Field(ge=0, le=5)] = 1.0
    length_ratio: NonNegativeFloat = 2.0
    length_extra: PositiveInt = 10
    max_new_tokens: Annotated[int, Field(ge=0, le=MAX_NEW_TOKENS)] | None = None
    nbest: PositiveInt | None = None
    temperature: NonNegativeFloat = 0.0
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed: Seed = 0

    @property
    def hypotheses(self) -> int:
        """Those that are open at once for each input. Sampling has one."""
        return 1 if self.temperature else max(self.beam, self.nbest or 1)

    @model_validator(mode="after")
    def _searches_or_samples(self) -> Self:
        if (self.nbest or 1) > (1 if self.temperature else 256):
            raise ValueError(
                f"nbest={self.nbest} needs beam search, with a beam of at most 256. Lower it, "
                "or set decode.temperature=0"
            )
        return self


class EvalConfig(Section):
    batch_tokens: PositiveInt = 4096
    checkpoint: Literal["best", "latest"] = "best"
    average: PositiveInt = 1
    bleu_tokenizer: BleuTokenizer | None = None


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

    def chosen_by_user(self, keys: Iterable[str]) -> Self:
        """An equal config, whose `data.model_fields_set` leaves out what only a preset set."""
        chosen = {key.removeprefix("data.") for key in keys if key.startswith("data.")}
        data = DataConfig.model_construct(chosen, **dict(self.data))
        return self.model_copy(update={"data": data})

    @model_validator(mode="after")
    def _enough_checkpoints(self) -> Self:
        if self.eval.average > self.train.keep_best:
            raise ValueError(
                f"eval.average={self.eval.average} is more than the {self.train.keep_best} best "
                "checkpoints that train.keep_best keeps. Lower it"
            )
        return self
