"""The `config.json` of a Llama-family model, and the model of ours that is the same."""

from typing import Any, Self

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from sut.config import Config
from sut.config.files import flatten, load_config
from sut.config.keys import spell_value
from sut.config.limits import MAX_LENGTH
from sut.errors import UserError, quote
from sut.inference.continuations import context_length

ARCHITECTURES = {"llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM"}
# What `transformers` takes for a key that a Mistral's file leaves out.
_MISTRAL_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}
_PLAIN_ROTARY = [("rope_type", "default"), ("type", "default"), ("partial_rotary_factor", 1)]
# In any other key, a model must equal the one that its `config.json` would be imported as.
_FREE_KEYS = {
    *("kernels", "dtype", "remat", "dropout", "causal"),  # These do not change a decoder's logits,
    *("halting_rule", "threshold", "halting_bias"),  # nor these a dense one's.
    *("attention.top_k", "attention.sample_last", "attention.window", "attention.combine"),
    *("attention.pattern_width", "attention.pattern_seed", "attention.kv_heads"),
    *("feed_forward.top_k", "feed_forward.sample_last"),
    *("attention.selection_bias", "feed_forward.selection_bias"),
    *("steps", "prelude", "group", "coda", "tied", "adapter_rank", "scale_embeddings"),  # Merged.
}


class LlamaConfig(BaseModel):
    """The keys that decide the logits, with the defaults of `transformers`."""

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    sliding_window: PositiveInt | None = None
    rope_theta: PositiveFloat = 10_000.0
    rms_norm_eps: PositiveFloat = 1e-6
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    bos_token_id: NonNegativeInt | None = None
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None

    @model_validator(mode="before")
    @classmethod
    def _of_this_family(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key, value, advice in _unsupported(given):
            raise ValueError(f"{key} is {quote(str(value))}, which sut lacks. {advice}")
        if given["model_type"] == "mistral":
            given = _MISTRAL_DEFAULTS | given | {"mlp_bias": False}
        rotary = given.get("rope_scaling") or given.get("rope_parameters") or {}
        return given | ({"rope_theta": rotary["rope_theta"]} if "rope_theta" in rotary else {})

    @model_validator(mode="after")
    def _only_mistral_has_a_window(self) -> Self:
        if self.model_type == "llama" and self.window < self.context:
            raise ValueError(
                f"sliding_window is {self.sliding_window}, and a Llama has no window. Remove "
                'that key, or set "model_type" to "mistral"'
            )
        return self

    @classmethod
    def of(cls, config: Config, vocabulary_size: int) -> Self:
        """Of our model with its loop unrolled. Refuses one that the format cannot hold."""
        model, attention = config.model, config.model.attention
        if config.data.task != "language":
            raise UserError(
                f"data.task={config.data.task} is no language model, which the transformers "
                "format needs. Leave out --format."
            )
        longest, window = context_length(config), attention.pattern_width + 1
        slides = attention.pattern == "local" and window < longest
        keys = flatten(model)
        llama = cls(
            model_type="mistral" if slides else "llama",
            vocab_size=vocabulary_size,
            hidden_size=model.width,
            intermediate_size=model.feed_forward.hidden,
            num_hidden_layers=model.layers,
            num_attention_heads=attention.heads,
            num_key_value_heads=attention.kv_heads or attention.heads,
            head_dim=attention.head_dim,
            max_position_embeddings=longest,
            sliding_window=window if slides else None,
            rope_theta=keys.get("attention.rotary.base", 10_000.0),
            rms_norm_eps=model.norm_epsilon,
            mlp_bias=model.bias,
            tie_word_embeddings=model.tie_embeddings,
        )
        free = _FREE_KEYS | ({"attention.pattern"} if attention.pattern == "dense" else set())
        needed = flatten(llama.as_ours().model)
        if faults := [
            f"model.{key}={spell_value(value)} (it has {spell_value(needed[key])})"
            for key, value in keys.items()
            if key not in free and value != needed.get(key, value)
        ]:
            raise UserError(
                f"a {llama.model_type.title()} in the transformers format cannot hold "
                f"{', '.join(faults)}. Leave out --format, or train a model with its settings."
            )
        return llama

    @property
    def context(self) -> int:
        return min(self.max_position_embeddings, MAX_LENGTH)

    @property
    def window(self) -> int:
        """How many tokens one sees, with itself."""
        return min(self.sliding_window or self.context, self.context)

    def as_ours(self) -> Config:
        """Only its `model` keys, and the task, are set."""
        heads = self.num_attention_heads
        model = {
            "layout": "decoder",
            "width": self.hidden_size,
            "steps": self.num_hidden_layers,
            "tied": False,
            "halting": False,
            "norm": "pre",
            "norm_type": "rms",
            "norm_epsilon": self.rms_norm_eps,
            "absolute_positions": False,
            "scale_embeddings": False,
            "tie_embeddings": self.tie_word_embeddings,
            "bias": self.mlp_bias,
            "attention": {
                "heads": heads,
                "kv_heads": self.num_key_value_heads or heads,
                "head_dim": self.head_dim or self.hidden_size // heads,
                "positions": "rotary",
                "rotary.base": self.rope_theta,
                # A dense model would see one training block at a time. With a window, it keeps
                # its whole context, and can still be fine-tuned on short blocks.
                "pattern": "local",
                "pattern_width": max(self.window - 1, 1),
            },
            "feed_forward": {"hidden": self.intermediate_size, "activation": "swiglu"},
        }
        return load_config(Config(), {"model": model, "data.task": "language"})

    def as_json(self) -> dict[str, Any]:
        """With the rotary base in the layouts of both version 4 and version 5."""
        return {
            "architectures": [ARCHITECTURES[self.model_type]],
            **self.model_dump(),
            "hidden_act": "silu",
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_theta},
            "dtype": "float32",
        }


def _unsupported(given: dict[str, Any]) -> list[tuple[str, Any, str]]:
    """Each key that asks for what we lack, with its value and what to do."""
    found, family = [], "Choose a Llama or a Mistral"
    if (kind := given.get("model_type")) not in list(ARCHITECTURES):
        return [("model_type", kind, family)]
    classes = given.get("architectures") or [ARCHITECTURES[kind]]
    if str(classes).lower() != str([ARCHITECTURES[kind]]).lower():
        found.append(("architectures", classes, f"Choose a {ARCHITECTURES[kind]}"))
    for key in ("rope_scaling", "rope_parameters"):
        rotary = given.get(key) or {}
        is_plain = isinstance(rotary, dict) and all(
            name == "rope_theta" or (name, value) in _PLAIN_ROTARY for name, value in rotary.items()
        )
        if not is_plain:
            name = isinstance(rotary, dict) and (rotary.get("rope_type") or rotary.get("type"))
            value = rotary if name in (False, None, "default") else name
            found.append((key, value, "Choose a model with plain rotary positions"))
    for key, usual, advice in (
        ("quantization_config", [None], "Choose the model's unquantised weights"),
        ("quantization", [None], "Choose the model's unquantised weights"),
        ("attention_bias", [None, False], "Choose a model without it"),
        ("hidden_act", [None, "silu", "swish"], "Choose a model with silu"),
        ("partial_rotary_factor", [None, 1], "Choose a model with plain rotary positions"),
        ("layer_types", [None], "Choose a model whose layers all have the same window"),
    ):
        if given.get(key) not in usual:
            found.append((key, given[key], advice))
    return found
