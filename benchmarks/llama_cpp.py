"""A Llama of our shape in llama.cpp. It needs its programs on the PATH, and the `gguf` package.

Build it for this CPU. A packaged build may use no vector instructions, and be many times slower.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from sut.model import Transformer

QUANTISED = ("q8_0", "q4_0")


def convert(model: Transformer, stack: ExitStack) -> dict[str, Path]:
    """A file of random weights for each precision."""
    if not (shutil.which("llama-batched-bench") and find_spec("gguf")):
        return {}
    folder = Path(stack.enter_context(TemporaryDirectory()))
    files = {name: folder / f"{name}.gguf" for name in ("float32", *QUANTISED)}
    _write(model, files["float32"])
    for name in QUANTISED:
        _run("llama-quantize", files["float32"], files[name], name)
    return files


def cases(
    files: dict[str, Path], prompts: int, prompt_tokens: int, new_tokens: int
) -> dict[str, Callable[[], float]]:
    """For each precision, with the attention that a trial finds fastest. It chooses no tokens."""

    def seconds(precision: str, flash: str) -> float:
        cache, threads = "f32" if precision == "float32" else "f16", len(os.sched_getaffinity(0))
        output = _run(
            *("llama-batched-bench", "-m", files[precision], "-t", threads, "-tb", threads),
            *("-npl", prompts, "-npp", prompt_tokens, "-c", 256 * prompts),
            *("-ntg", f"{new_tokens},1"),  # It may exit before it prints its last result.
            *("-ctk", cache, "-ctv", cache, "-fa", flash, "--output-format", "jsonl"),
        )
        return next(json.loads(x)["t"] for x in output.splitlines() if x.startswith("{"))

    return {
        f"llama_cpp_{name}": min(
            (partial(seconds, name, x) for x in ("on", "off")), key=lambda x: x()
        )
        for name in files
    }


def _run(*command: object) -> str:
    words = list(map(str, command))
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


def _write(model: Transformer, path: Path) -> None:
    from gguf import GGUFWriter

    config, writer, rng = model.config, GGUFWriter(path, "llama"), np.random.default_rng(0)
    width, attention, hidden = config.width, config.attention, config.feed_forward.hidden
    (kv_heads, head_dim), inner = attention.kv_shape, attention.heads * attention.head_dim
    writer.add_block_count(config.steps)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    writer.add_vocab_size(model.symbols.size)
    writer.add_tokenizer_model("none")
    block = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (width,)),
        **dict.fromkeys(("attn_k", "attn_v"), (kv_heads * head_dim, width)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (hidden, width)),
        **{"attn_q": (inner, width), "attn_output": (width, inner), "ffn_down": (width, hidden)},
    }
    shapes = {f"blk.{n}.{name}": x for n in range(config.steps) for name, x in block.items()}
    shapes |= {"token_embd": (model.symbols.size, width), "output_norm": (width,)}
    for name, shape in shapes.items():
        weight = rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5
        writer.add_tensor(f"{name}.weight", weight if len(shape) > 1 else np.ones_like(weight))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
