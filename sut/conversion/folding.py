"""Tying an untied model's layers into a loop, with adapters for what is left (Bae et al., 2024)."""

import re
from collections import defaultdict

import jax
import numpy as np
from jaxtyping import Float

from sut.config import Config
from sut.config.files import load_config
from sut.conversion.llama_weights import Arrays
from sut.errors import UserError
from sut.model import VocabSpec
from sut.model.weights import Weights, abstract_model, roles_of, weights_of
from sut.system.printable import warn
from sut.system.progress import progress

_IN_A_BLOCK = re.compile(r"(encoder|decoder)\.blocks\.(\d+)\.(.+)")


def folded_config(config: Config, symbols: VocabSpec, blocks: int, rank: int | None) -> Config:
    """A `rank` of None is full. With 0 there are no adapters, and the steps share everything."""
    model = config.model
    if model.tied:
        raise UserError(
            "this model already has a loop (model.tied=true). Give one with model.tied=false, "
            "such as `sut import` writes."
        )
    if model.steps % blocks:
        divisors = ", ".join(str(n) for n in range(1, model.steps + 1) if not model.steps % n)
        raise UserError(
            f"--blocks {blocks} does not divide the model's {model.steps} layers. "
            f"Choose from {divisors}."
        )
    for key in ("injection", "step_embedding"):
        if blocks > 1 and (part := getattr(model, key)) != "none":
            raise UserError(
                f"model.{key}={part} acts before each layer, and a loop has it only before each "
                "step. Give --blocks 1."
            )
    untied = abstract_model(model, symbols)
    shapes, roles = weights_of(untied), roles_of(untied)
    matrices = (x for x in shapes if roles[x] == "hidden" and _IN_A_BLOCK.match(x))
    full = max((min(shapes[name].shape[-2:]) for name in matrices), default=1)
    loop = {
        "tied": True,
        "group": blocks,
        "steps": model.steps // blocks,
        "adapter_rank": full if rank is None else min(rank, full),
    }
    return load_config(config, {"model": loop})


def fold(weights: Weights, config: Config, symbols: VocabSpec, exact: bool = False) -> Arrays:
    """The weights for a `folded_config`. Layer `l` becomes block `l mod N` at step `l div N`."""
    shapes, averaged = weights_of(abstract_model(config.model, symbols)), []
    folded, by_step = {}, defaultdict[tuple[str, str], dict[int, np.ndarray]](dict)
    for name, weight in jax.device_get(weights).items():
        if match := _IN_A_BLOCK.fullmatch(name):
            step, block = divmod(int(match[2]), config.model.group)
            by_step[match[1], f"{block}.{match[3]}"][step] = weight
        else:
            folded[name] = weight
    with progress("folding", len(by_step)) as advance:
        for (stack, path), steps in by_step.items():
            layers = np.stack([steps[step] for step in sorted(steps)])
            folded[f"{stack}.blocks.{path}"] = mean = layers.mean(0).astype(layers.dtype)
            down, up, offset = (f"{stack}.adapters.{path}.{x}" for x in ("down", "up", "offset"))
            if down in shapes:
                folded[down], folded[up] = _low_rank(layers - mean, shapes[down].shape[-1])
            elif offset in shapes:
                folded[offset] = layers - mean
            elif config.model.adapter_rank and (layers != layers[0]).any():
                averaged.append(f"{stack}.blocks.{path}")
            advance(1)
    for name in averaged[:1]:
        fault = f"state such as {name} differs by layer and takes no adapter"
        if exact:
            raise UserError(f"{fault}, so no fold is exact. Give --rank a number, to average it.")
        warn(f"{fault}, so the steps share its mean")
    return folded


def _low_rank(
    matrices: Float[np.ndarray, "*each inputs outputs"], rank: int
) -> tuple[Float[np.ndarray, "*each inputs rank"], Float[np.ndarray, "*each rank outputs"]]:
    """The nearest product of that rank. `down` is orthonormal even for zeros, so `up` can learn."""
    left, singular, right = np.linalg.svd(matrices, full_matrices=False)
    return left[..., :rank], singular[..., :rank, None] * right[..., :rank, :]
