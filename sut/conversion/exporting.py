"""Writing a dense model of ours as a folder that `transformers` opens."""

import json
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from safetensors.numpy import save

from sut.config import ModelConfig
from sut.conversion.llama_config import LlamaConfig
from sut.conversion.llama_weights import Arrays, to_llama
from sut.conversion.tokenizer_json import tokenizer_files
from sut.errors import UserError
from sut.inference.trained import TrainedModel
from sut.system.files import drafting
from sut.tasks.text_task import TextTask


def write_transformers(model: TrainedModel, folder: Path) -> None:
    """The folder appears whole or not at all, and replaces nothing but an empty one."""
    config, symbols = model.config, model.task.symbols
    llama = LlamaConfig.of(config, symbols.size)
    special = {"bos_token_id": symbols.start, "eos_token_id": symbols.end}
    banned = np.flatnonzero(~model.task.answer_tokens()).tolist()
    files: dict[str, Any] = {
        "config.json": llama.as_json() | special,
        "generation_config.json": special | {"suppress_tokens": banned or None},
        **tokenizer_files(cast(TextTask, model.task), llama.max_position_embeddings),
    }
    weights = unrolled(jax.device_get(model.weights), config.model)
    tensors = to_llama(_with_embeddings_scaled(weights, config.model), llama.as_ours().model)
    arrays = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with drafting(folder) as draft:
            draft.mkdir()
            for name, content in files.items():
                text = json.dumps(content, indent=2, ensure_ascii=False)
                (draft / name).write_bytes(f"{text}\n".encode())
            (draft / "model.safetensors").write_bytes(save(arrays, {"format": "pt"}))
    except OSError as error:
        raise UserError(
            f"cannot export to {folder}: {error.strerror}. Choose a new folder for --out."
        ) from error


def unrolled(weights: Arrays, config: ModelConfig) -> Arrays:
    """Of an untied decoder, with a block for each that a token passes, and its adapters merged."""
    if not config.tied:
        return weights

    def block(part: str, index: int) -> Arrays:
        prefix = f"decoder.{part}.{index}."
        return {k.removeprefix(prefix): x for k, x in weights.items() if k.startswith(prefix)}

    def adapted(index: int, step: int) -> Arrays:
        merged, adapters = block("blocks", index), block("adapters", index)
        for path, weight in merged.items():
            if f"{path}.down" in adapters:
                merged[path] = (
                    weight + adapters[f"{path}.down"][step] @ adapters[f"{path}.up"][step]
                )
            elif f"{path}.offset" in adapters:
                merged[path] = weight + adapters[f"{path}.offset"][step]
        return merged

    layers = [
        *(block("prelude", index) for index in range(config.prelude)),
        *(adapted(index, step) for step in range(config.steps) for index in range(config.group)),
        *(block("coda", index) for index in range(config.coda)),
    ]
    stacked = tuple(f"decoder.{part}." for part in ("prelude", "blocks", "adapters", "coda"))
    return {name: x for name, x in weights.items() if not name.startswith(stacked)} | {
        f"decoder.blocks.{n}.{path}": x
        for n, layer in enumerate(layers)
        for path, x in layer.items()
    }


def _with_embeddings_scaled(weights: Arrays, config: ModelConfig) -> Arrays:
    """A tied output layer grows with them, so the last norm shrinks by as much."""
    scale = config.width**0.5 if config.scale_embeddings else 1
    changed = {"embedding.embedding": weights["embedding.embedding"] * scale}
    if config.tie_embeddings:
        changed["decoder.final_norm.scale"] = weights["decoder.final_norm.scale"] / scale
    return weights | changed
