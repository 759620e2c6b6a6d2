"""Every key, with its default, its limits, and whether it may change once a model is trained.

After a change here, run `python docs/configuration.py` to write `docs/configuration.md` again.
"""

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

from sut.config.choices import Chooses, SectionWithParts
from sut.config.masks import own_masks, read_pattern
from sut.config.section import (
    AbsolutePath,
    Condition,
    DataPath,
    Section,
    absolute_path_or_url,
    option,
)
from sut.defaults import SHIPPED_MODELS


def _all_absolute(paths: str) -> str:
    resolved = [absolute_path_or_url(path.strip()) for path in paths.split(",") if path.strip()]
    if not resolved:
        raise ValueError("Give at least one path")
    if any("," in path for path in resolved):
        raise ValueError("Commas separate the paths, so rename the folder that has one in its name")
    return ",".join(resolved)


def _model_name(name: str) -> str:
    return (
        name if name in SHIPPED_MODELS and not Path(name).exists() else absolute_path_or_url(name)
    )


def _separator(text: str) -> str:
    """White space has names, since the command line strips it."""
    if text not in NAMED_SEPARATORS and (len(text) != 1 or text in '"\r\n\0'):
        raise ValueError("Give one character, or tab or space")
    return text


def _back_end(name: object) -> object:
    """`pallas` and `mosaic` are other names for `gpu`."""
    return "gpu" if name in ("pallas", "mosaic") else name


BackEnd = Literal["auto", "native", "tiled", "gpu", "megablox", "reference"]
# The upper limits of sizes are beyond any machine. They are there to prevent an overflow.
MAX_INT32 = 2**31 - 1
MAX_LENGTH = 32_768  # Tokens in a sequence.
MAX_NEW_TOKENS = 2**16
MAX_UNTIED_STEPS = 2**10  # Each is a module of its own.
DATA_FILE_KEYS = ("path", "train", "valid", "test")
DATA_FOLDER_KEYS = ("cache", "tfds_dir", "archives")
NAMED_SEPARATORS = {"tab": "\t", r"\t": "\t", "space": " "}

Rate = Annotated[float, Field(ge=0, lt=1)]
Length = Annotated[int, Field(ge=2, le=MAX_LENGTH)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
AbsolutePaths = Annotated[str, AfterValidator(_all_absolute)]
ModelName = Annotated[str, AfterValidator(_model_name)]
Separator = Annotated[str, AfterValidator(_separator)]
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


class ExpertsConfig(SectionWithParts):
    experts: PositiveInt = option(1, "`E`.", le=2**20)
    top_k: PositiveInt = option(1, "`k`, the experts per token.", fine_tune=True)
    sample_last: bool = option(False, "In training, sample the last of the `k`.", fine_tune=True)
    router: Annotated[str, Chooses("router")] = option("mlp")

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(
                f"top_k={self.top_k} is more than experts={self.experts}. "
                "Lower top_k or add experts"
            )
        return self


class AttentionConfig(ExpertsConfig):
    heads: PositiveInt = option(4, "`H`, per expert.", le=2**16)
    head_dim: PositiveInt = option(32, "`D`.", le=2**16)
    positions: Annotated[str, Chooses("position scheme")] = option("relative")
    window: NonNegativeInt = option(8, "`W`, the maximum relative position.", le=2**20)
    pattern: Annotated[str, AfterValidator(read_pattern)] = option(
        "dense", "Or `local`, `strided`, `fixed`, `star`, `random` or a mask file.", fine_tune=True
    )
    pattern_width: PositiveInt = option(8, "The pattern's `w`.", le=MAX_LENGTH, fine_tune=True)
    pattern_seed: Seed = option(0, "For `random`.", fine_tune=True)
    combine: Literal["turns", "union", "heads"] = option(
        "turns", "How a pattern's masks are used.", fine_tune=True
    )
    normaliser: Literal["softmax", "hardmax", "sparsemax"] = option(
        "softmax", eval=True, fine_tune=True
    )

    @property
    def reach(self) -> int | None:
        """How far a token sees to each side, in the patterns that compute only that band."""
        return self.pattern_width if self.pattern in ("local", "star") else None

    @property
    def max_tokens(self) -> int | None:
        """The longest sequence that a user's own masks cover."""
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
    hidden: PositiveInt = option(256, "`F`, per expert.", le=2**24)
    activation: Annotated[str, Chooses("activation")] = option("gelu")


class ModelConfig(SectionWithParts):
    layout: Literal["encoder-decoder", "classifier", "tagger", "decoder"] = option(
        "encoder-decoder", "A classifier answers at its first token, a tagger at each."
    )
    causal: bool = option(False, "Hide later tokens in the encoder too.")
    width: PositiveInt = option(128, "`d`.", le=2**20)
    steps: PositiveInt = option(
        6, "`L`, the maximum depth.", le=2**16, eval=Condition.TIED, fine_tune=Condition.TIED
    )
    log_steps: bool = option(
        False, "Take only `⌈log₂ n⌉` steps for `n` tokens.", eval=True, fine_tune=True
    )
    prelude: NonNegativeInt = option(0, "Blocks before the loop.", le=2**10)
    group: PositiveInt = option(1, "Blocks in each step.", le=2**10)
    coda: NonNegativeInt = option(0, "Blocks after the loop.", le=2**10)
    tied: bool = option(True, "Share weights between steps. Halting needs this.")
    halting: bool = option(True, "Let tokens stop early.", eval=Condition.WEIGHTLESS_RULE)
    halting_rule: Annotated[str, Chooses("halting rule")] = option(
        "stick-breaking", "Choosing one turns halting on.", eval=Condition.WEIGHTLESS_RULE
    )
    threshold: PositiveFloat = option(
        0.999,
        "A token halts once less than `1 − threshold` of its stick remains.",
        le=1,
        eval=True,
        fine_tune=True,
    )
    halting_bias: float = option(0.0, "Added to the halting logit.", fine_tune=True)
    norm: Literal["pre", "post"] = option("post")
    norm_type: Annotated[str, Chooses("norm")] = option("layer")
    dropout: Rate = option(
        0.0, "On embeddings, residuals, attention, activations and routers.", fine_tune=True
    )
    absolute_positions: bool = option(True, "Add sinusoids to the embeddings.")
    segment_embedding: bool = option(False, "Logic: embed each token's side of the separator.")
    injection: Annotated[str, Chooses("injection")] = option(
        "none", "Feeds the input to every step."
    )
    step_embedding: Annotated[str, Chooses("step embedding")] = option("none")
    gate: Annotated[str, Chooses("gate")] = option("none", "Lets a token keep its state.")
    pair_encoder: Annotated[str, Chooses("pair encoder")] = option(
        "joint", "How a classifier reads two inputs."
    )
    attention: AttentionConfig = AttentionConfig()
    feed_forward: FeedForwardConfig = FeedForwardConfig()
    kernels: Annotated[BackEnd, BeforeValidator(_back_end)] = option(
        "auto", "The back end.", resume=True, eval=True, fine_tune=True
    )
    dtype: Literal["float32", "bfloat16"] = option(
        "float32", "For large matrix products.", resume=True, eval=True, fine_tune=True
    )
    remat: bool = option(
        False, "Recompute steps in the backward pass, to save memory.", resume=True, fine_tune=True
    )

    @property
    def layers(self) -> int:
        """The maximum number of blocks that a token passes in one stack."""
        return self.prelude + self.steps * self.group + self.coda

    @property
    def stacks(self) -> dict[str, bool]:
        """Whether each stack is causal, by its name."""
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
        if not self.tied and self.steps > MAX_UNTIED_STEPS:
            raise ValueError(
                f"steps={self.steps} is too many to untie. The maximum is {MAX_UNTIED_STEPS:,}"
            )
        if self.causal and self.layout == "classifier":
            raise ValueError("causal=true would hide the input from a classifier. Set it to false")
        return self


class DataConfig(SectionWithParts):
    """Keys that tasks share. Each task lists those that it reads, and refuses the others."""

    task: Annotated[str, Chooses("task")] = option("logic", eval=False, fine_tune=False)
    path: DataPath | None = option(
        None, "The folder of logic, CFQ or SCAN, CFQ's archive, or an automaton.", resume=True
    )
    split: str | None = option(None, "Logic: `A`, `B` or `C`. CFQ: `mcd1` to `mcd3`.", eval=False)
    max_length: PositiveInt = option(512, "Maximum input tokens.", le=MAX_LENGTH, resume=True)
    # Logic and the synthetic tasks.
    notation: Literal["brackets", "prefix"] = option(
        "brackets", "How logic's formulas are tokenised.", eval=False, fine_tune=False
    )
    generated_pairs: int = option(500_000, "Training examples to draw.", ge=1000, le=10_000_000)
    seed: Seed = option(0, "For generated data, and lookup's functions.")
    generated_tests: PositiveInt | None = option(
        None, "Maximum size of a generated test split. Unset, 1,000 if synthetic.", resume=True
    )
    augment: bool = option(False, "Rename logic's variables or CFQ's entities; swap formulas.")
    length: Length = option(16, "Synthetic tasks: the largest size trained on.")
    test_length: Length | None = option(None, "The largest size tested.", resume=True)
    symbols: int = option(
        32,
        "The alphabet of copy, connectivity and lookup.",
        ge=2,
        le=4096,
        eval=False,
        fine_tune=False,
    )
    # The user's own files.
    train: AbsolutePaths | None = option(
        None, "Files, with commas between. Translation adds `.LANG` to each.", resume=True
    )
    valid: DataPath | None = option(None, "One such file.", resume=True)
    test: DataPath | None = option(None, "One such file.", resume=True)
    valid_fraction: PositiveFloat | None = option(
        None, "The share held out if `data.valid` is unset.", lt=1
    )
    # Tables.
    input_field: str | None = option(None, "A column, or two for a pair. Unset, the first of two.")
    target_field: str | None = option(None, "Unset, the only other column.")
    header: bool | None = option(None, "Whether a table has one. Unset, detected.")
    separator: Separator | None = option(None, "A character, `tab` or `space`. Unset, detected.")
    quoted: bool | None = option(None, "Whether quotation marks enclose cells. Unset, detected.")
    # Running text.
    block_size: Length | None = option(
        None,
        "Read running text, in blocks of this many tokens.",
        eval=False,
        fine_tune=Condition.RUNNING_TEXT,
    )
    text_field: str = option("text", "A document's field in JSONL or Parquet.", min_length=1)
    # Translation.
    source_lang: Language = option("en", eval=False)
    target_lang: Language = option("de", eval=False)
    dataset: Literal["wmt14_translate/de-en"] | None = option(None, "Used without `data.train`.")
    # Any task on text.
    tokenizer: Literal["bpe", "unigram", "word", "char"] | None = option(
        None, "Unset, BPE, or words for CFQ.", eval=False, fine_tune=False
    )
    vocabulary: DataPath | None = option(
        None, "Your own SentencePiece model.", eval=False, fine_tune=False
    )
    vocabulary_size: int = option(
        8000, "At least 300 for SentencePiece.", ge=4, le=2**16, eval=False, fine_tune=False
    )
    vocabulary_pairs: PositiveInt = option(1_000_000, "Maximum pairs to train the vocabulary on.")
    max_train_length: Length = option(256, "Longer training pairs are dropped.")
    max_ratio: float | None = option(None, "Pairs with a greater length ratio are dropped.", ge=1)
    cache: AbsolutePath | None = option(
        None, "For prepared data. Unset, `$XDG_CACHE_HOME/sut` or `~/.cache/sut`.", resume=True
    )
    tfds_dir: AbsolutePath | None = option(
        None, "For TensorFlow Datasets. Unset, in the cache.", resume=True
    )
    archives: AbsolutePath | None = option(
        None, "A folder of official archives, to avoid a download.", resume=True
    )

    @model_validator(mode="after")
    def _room_for_bytes(self) -> Self:
        if self.vocabulary_size < 300 and self.tokenizer not in ("word", "char"):
            raise ValueError(
                f"vocabulary_size={self.vocabulary_size} leaves no room for the 256 bytes. Raise "
                "it to 300 or more, or set data.tokenizer to word or char"
            )
        return self


class LossConfig(SectionWithParts):
    label_smoothing: Rate = option(0.0)
    mim_weight: NonNegativeFloat = option(0.01, "For the mutual-information loss.")
    switch_weight: NonNegativeFloat = option(0.0, "For the Switch Transformer's balance loss.")
    act_weight: NonNegativeFloat = option(0.001, "For the halting cost, such as expected depth.")
    act_warmup: NonNegativeInt = option(0, "Updates over which that weight grows.", le=MAX_INT32)
    hint_weight: NonNegativeFloat = option(0.0, "For the loss on logic's subformulas.")
    extra: Annotated[tuple[str, ...], Chooses("extra loss")] = option(())


class OptimizerConfig(SectionWithParts):
    name: Annotated[str, Chooses("optimizer")] = option(
        "adam", "Muon takes the hidden matrices, and Adam the rest.", resume=False
    )
    learning_rate: PositiveFloat = option(7e-4, "The peak.")
    schedule: Literal["inverse-sqrt", "linear", "cosine", "constant"] = option(
        "inverse-sqrt", "`linear` and `cosine` end at 0."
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


class DecodeConfig(Section):
    beam: PositiveInt = option(4, "1 is greedy.", le=256)
    length_penalty: NonNegativeFloat = option(
        1.0, "Ranks by `log p / length ** length_penalty`.", le=5
    )
    length_ratio: NonNegativeFloat = option(2.0, "Maximum output tokens per input token.", le=2**13)
    length_extra: PositiveInt = option(10, "Added to that maximum.", le=2**20)
    max_new_tokens: NonNegativeInt | None = option(None, "Replaces those two.", le=MAX_NEW_TOKENS)
    nbest: PositiveInt | None = option(None, "Answers listed by `predict --json`.")
    temperature: NonNegativeFloat = option(0.0, "Above 0, sampling replaces beam search.")
    top_k: PositiveInt | None = option(None, "Sample among this many tokens.")
    top_p: PositiveFloat = option(1.0, "Nucleus sampling, after `top_k`.", le=1)
    seed: Seed = option(0, "For sampling.")

    @property
    def hypotheses(self) -> int:
        """The number of hypotheses that are decoded at once for each input."""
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
    batch_tokens: PositiveInt = option(4096, "Per device, counting each beam.", le=MAX_INT32)
    checkpoint: Literal["best", "latest"] = option("best", eval=Condition.NOT_EXPORTED)
    average: PositiveInt = option(1, "Best checkpoints to average.", eval=Condition.NOT_EXPORTED)
    bleu_tokenizer: BleuTokenizer | None = option(None, "Unset, the target language decides.")


class MeshConfig(Section):
    data: PositiveInt | None = option(None, "Devices that split only the batch. Unset, the rest.")
    fsdp: PositiveInt = option(1, "Devices that also split each matrix.")
    expert: PositiveInt = option(1, "Devices that also split the experts.")


class Config(Section):
    data: DataConfig = option(DataConfig(), eval=True, fine_tune=True)
    model: ModelConfig = option(ModelConfig())
    loss: LossConfig = option(LossConfig(), resume=True, fine_tune=True)
    optimizer: OptimizerConfig = option(OptimizerConfig(), resume=True, fine_tune=True)
    train: TrainConfig = option(TrainConfig(), resume=True, fine_tune=True)
    decode: DecodeConfig = option(DecodeConfig(), resume=True, eval=True, fine_tune=True)
    eval: EvalConfig = option(EvalConfig(), resume=True, eval=True, fine_tune=True)
    mesh: MeshConfig = option(MeshConfig(), resume=True, eval=True, fine_tune=True)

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
