"""The `model` keys."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from sut.config.choices import Chooses, SectionWithParts
from sut.config.limits import MAX_LENGTH, MAX_UNTIED_STEPS, Rate, Seed
from sut.config.masks import own_masks, read_pattern
from sut.config.section import (
    Condition,
    option,
)


def _back_end(name: object) -> object:
    """`pallas` and `mosaic` are other names for `gpu`."""
    return "gpu" if name in ("pallas", "mosaic") else name


BackEnd = Literal["auto", "native", "tiled", "gpu", "megablox", "reference"]


class ExpertsConfig(SectionWithParts):
    experts: PositiveInt = option(1, "`E`.", le=2**20)
    top_k: PositiveInt = option(1, "`k`, the experts per token.", fine_tune=True)
    sample_last: bool = option(False, "In training, sample the last of the `k`.", fine_tune=True)
    router: Annotated[str, Chooses("router")] = option("mlp")
    selection_bias: bool = option(
        False, "A bias for each expert. `loss.balance=bias` sets it.", fine_tune=True
    )

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(
                f"top_k={self.top_k} is more than experts={self.experts}. "
                "Lower top_k or add experts"
            )
        return self


class AttentionConfig(ExpertsConfig):
    sublayer: Annotated[str, Chooses("attention sublayer")] = option("standard")
    heads: PositiveInt = option(4, "`H`, per expert.", le=2**16)
    kv_heads: PositiveInt | None = option(None, "For grouped-query attention. Unset, `heads`.")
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
    def kv_shape(self) -> tuple[int, int]:
        """Of one token's key, or its value."""
        return self.kv_heads or self.heads, self.head_dim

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
    def _equal_groups(self) -> Self:
        if self.kv_heads and self.heads % self.kv_heads:
            raise ValueError(
                f"kv_heads={self.kv_heads} does not divide heads={self.heads}. Choose one that does"
            )
        return self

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
    sublayer: Annotated[str, Chooses("feed-forward sublayer")] = option("standard")
    hidden: PositiveInt = option(256, "`F`, per expert.", le=2**24)
    shared_experts: NonNegativeInt = option(
        0, "Further experts, which every token takes.", le=64, fine_tune=True
    )
    activation: Annotated[str, Chooses("activation")] = option("gelu")


class ModelConfig(SectionWithParts):
    layout: Literal["encoder-decoder", "classifier", "tagger", "decoder"] = option(
        "encoder-decoder",
        "A classifier answers at its first token, a tagger at each.",
        fine_tune=True,
    )
    causal: bool = option(False, "Hide later tokens in the encoder too.", fine_tune=True)
    width: PositiveInt = option(128, "`d`.", le=2**20)
    steps: PositiveInt = option(
        6, "`L`, the maximum depth.", le=2**16, eval=Condition.TIED, fine_tune=True
    )
    log_steps: bool = option(
        False, "Take only `⌈log₂ n⌉` steps for `n` tokens.", eval=True, fine_tune=True
    )
    prelude: NonNegativeInt = option(0, "Blocks before the loop.", le=2**10, fine_tune=True)
    group: PositiveInt = option(1, "Blocks in each step.", le=2**10, fine_tune=True)
    coda: NonNegativeInt = option(0, "Blocks after the loop.", le=2**10, fine_tune=True)
    tied: bool = option(True, "Share weights between steps. Halting needs this.")
    adapter_rank: NonNegativeInt = option(
        0, "Of each step's low-rank change to the tied weights.", le=2**20, fine_tune=True
    )
    halting: bool = option(
        True, "Let tokens stop early.", eval=Condition.WEIGHTLESS_RULE, fine_tune=True
    )
    halting_rule: Annotated[str, Chooses("halting rule")] = option(
        "stick-breaking",
        "Choosing one turns halting on.",
        eval=Condition.WEIGHTLESS_RULE,
        fine_tune=True,
    )
    threshold: PositiveFloat = option(
        0.999,
        "A token halts once less than `1 − threshold` of its stick remains.",
        le=1,
        eval=True,
        fine_tune=True,
    )
    halting_bias: float = option(0.0, "Added to the halting logit.", fine_tune=True)
    norm: Literal["pre", "post", "sandwich"] = option("post", "A sandwich has one on each side.")
    norm_type: Annotated[str, Chooses("norm")] = option("layer")
    norm_epsilon: PositiveFloat = option(1e-5)
    bias: bool = option(
        True, "Whether linear layers have biases. Attention's never do.", fine_tune=True
    )
    tie_embeddings: bool = option(
        True, "Whether a decoder's output layer is the embedding.", fine_tune=True
    )
    scale_embeddings: bool = option(True, "Multiply the embeddings by `√d`.")
    dropout: Rate = option(
        0.0, "On embeddings, residuals, attention, activations and routers.", fine_tune=True
    )
    layer_dropout: Rate = option(
        0.0, "The chance that a training sequence skips each untied layer.", fine_tune=True
    )
    absolute_positions: bool = option(True, "Add sinusoids to the embeddings.")
    segment_embedding: bool = option(
        False, "Logic: embed each token's side of the separator.", fine_tune=True
    )
    injection: Annotated[str, Chooses("injection")] = option(
        "none", "Feeds the input to every step."
    )
    step_embedding: Annotated[str, Chooses("step embedding")] = option("none")
    gate: Annotated[str, Chooses("gate")] = option("none", "Lets a token keep its state.")
    pair_encoder: Annotated[str, Chooses("pair encoder")] = option(
        "joint", "How a classifier reads two inputs.", fine_tune=True
    )
    block: Annotated[str, Chooses("block")] = option("standard")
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
        if self.adapter_rank and not self.tied:
            raise ValueError(
                f"adapter_rank={self.adapter_rank} changes tied weights, and an untied model has "
                "none. Set it to 0"
            )
        if self.layer_dropout and self.tied:
            raise ValueError(
                f"layer_dropout={self.layer_dropout} is for an untied model. "
                "Set it to 0, and train.depth=uniform to vary the depth of a loop"
            )
        if not self.tied and self.steps > MAX_UNTIED_STEPS:
            raise ValueError(
                f"steps={self.steps} is too many to untie. The maximum is {MAX_UNTIED_STEPS:,}"
            )
        if self.causal and self.layout == "classifier":
            raise ValueError("causal=true would hide the input from a classifier. Set it to false")
        return self
