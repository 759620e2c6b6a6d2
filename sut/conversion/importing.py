"""Reading a pretrained Llama or Mistral as a model of ours."""

from typing import Any

import numpy as np
from pydantic import BaseModel, field_validator

from sut.config import Config
from sut.config.files import load_config
from sut.conversion.checkpoint import (
    CONFIG,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Checkpoint,
)
from sut.conversion.llama_config import LlamaConfig
from sut.conversion.llama_weights import EMBEDDING, OUTPUT_LAYER, Arrays, from_llama, to_llama
from sut.conversion.tokenizer_json import TokenizerFile
from sut.data.provenance import Provenance
from sut.errors import UserError, quote
from sut.model.weights import abstract_model, weights_of
from sut.tasks import Task, make_task

_BLOCK_SIZE = 512  # Of a fine-tune. The model's window stays as long as it was.
_USUAL_SETTINGS = {
    "data.valid_fraction": 0.02,
    "optimizer": {
        "learning_rate": 1e-4,
        "schedule": "linear",
        "warmup": 20,
        "beta2": 0.95,
        "epsilon": 1e-8,
        "weight_decay": 0.01,
    },
    "train": {
        "updates": 200,
        "batch_tokens": 2048,
        "buckets": 1,
        "log_every": 10,
        "validate_every": 50,
        "validation_examples": 32,
        "checkpoint_every": 50,
    },
    "model.remat": True,
    "decode": {"beam": 1, "max_new_tokens": 100},
    "eval.batch_tokens": 2048,
}


class _SpecialTokens(BaseModel):
    bos_token: str | None = None
    eos_token: str | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _text(cls, token: Any) -> Any:
        return token.get("content") if isinstance(token, dict) else token


def read_transformers(name: str) -> tuple[Config, Task, Arrays]:
    """Whatever its small files show to be wrong is refused before the weights are fetched."""
    checkpoint = Checkpoint(name)
    llama = checkpoint.parse(CONFIG, LlamaConfig)
    data = _vocabulary_keys(checkpoint, llama) | {
        "block_size": min(_BLOCK_SIZE, llama.context),
        "max_length": llama.context,
    }
    try:
        config = load_config(llama.as_ours(), _USUAL_SETTINGS | {"data": data})
    except UserError as error:
        fault = str(error).partition(": ")[2] or error  # Without the origin of the setting.
        raise UserError(f"{name}/{CONFIG} gives a model that sut cannot hold: {fault}") from error
    task = make_task(config)
    task.read_provenance = lambda: Provenance().noting(has_all_keys=False)  # Its data is unknown.
    shapes = {k: x.shape for k, x in weights_of(abstract_model(config.model, task.symbols)).items()}
    # Untouched zeros take no memory.
    blank = to_llama({k: np.zeros(shape, bool) for k, shape in shapes.items()}, config.model)
    tensors = checkpoint.read_tensors()
    _check_tensors(tensors, {k: x.shape for k, x in blank.items()}, name)
    return config, task, from_llama(tensors, shapes, config.model)


def _vocabulary_keys(checkpoint: Checkpoint, llama: LlamaConfig) -> dict[str, Any]:
    advice = "Open its tokenizer with AutoTokenizer and save it, which writes one"
    path = checkpoint.require(TOKENIZER, advice)
    tokenizer = checkpoint.parse(TOKENIZER, TokenizerFile)
    files = (x for x in (TOKENIZER_CONFIG, SPECIAL_TOKENS) if checkpoint.has(x))
    named = [checkpoint.parse(file, _SpecialTokens) for file in files]
    added: dict[int | None, str] = {token.id: token.content for token in tokenizer.added_tokens}
    ends = llama.eos_token_id if isinstance(llama.eos_token_id, list) else [llama.eos_token_id]
    end = next(filter(None, [*(x.eos_token for x in named), *map(added.get, ends)]), None)
    if not end:
        raise UserError(
            f"{quote(checkpoint.name)} names no end token. Set eos_token in its {TOKENIZER_CONFIG}."
        )
    first = tokenizer.first_tokens()
    if len(first) > 1:
        raise UserError(
            f"{path} puts {quote(' '.join(first))} before each text, and sut puts one token at "
            "most. Shorten its post_processor."
        )
    starts = [*first, *(x.bos_token for x in named), added.get(llama.bos_token_id)]
    return {
        "vocabulary": str(path),
        "start_token": next(filter(None, starts), end),
        "end_token": end,
        "add_start_token": bool(first),
        "padded_vocabulary_size": llama.vocab_size,
    }


def _check_tensors(tensors: Arrays, needed: dict[str, tuple[int, ...]], origin: str) -> None:
    def unfit(fault: str) -> UserError:
        return UserError(
            f"the weights of {quote(origin)} do not fit its {CONFIG}: {fault}. "
            "Give the files of one Llama or Mistral, as `transformers` saved them."
        )

    for name, shape in needed.items():
        if name not in tensors:
            raise unfit(f"{name} is missing")
        if tensors[name].shape != shape:
            raise unfit(f"{name} has the shape {tensors[name].shape}, and not {shape}")
    for name in sorted(tensors.keys() - needed.keys()):
        if name == OUTPUT_LAYER and not np.array_equal(tensors[name], tensors[EMBEDDING]):
            raise unfit(f"tie_word_embeddings is true, and {name} is not the embedding")
        if name != OUTPUT_LAYER and not name.endswith("rotary_emb.inv_freq"):
            raise unfit(f"a Llama has no {quote(name)}")
