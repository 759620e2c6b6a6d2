"""Traces the model with every shape annotation checked. It must be run before `sut` is imported."""

from jaxtyping import install_import_hook

with install_import_hook(["sut.model", "sut.training.losses"], "beartype.beartype"):
    from sut.model import decoding
    from sut.training import losses

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jaxtyping import TypeCheckError

from sut.config import LossConfig
from sut.kernels.reference import Reference
from sut.model import Transformer
from tests.support import VOCAB, small_config

# No two axes have the same size, so that a wrong name cannot pass.
SOURCE, TARGET = jnp.zeros((7, 9), int), jnp.zeros((7, 6), int)
ATTENTION = {"experts": 3, "top_k": 2, "heads": 5, "head_dim": 4}
CONFIGS = [
    {"dropout": 0.1, "attention": ATTENTION | {"window": 1}},
    {
        "layout": "decoder",
        "halting_rule": "ponder",
        "norm": "pre",
        "coda": 1,
        "attention": ATTENTION | {"positions": "rotary", "router": "sigmoid"},
        "feed_forward": {"hidden": 13, "activation": "swiglu"},
    },
    {
        "attention": ATTENTION | {"positions": "geometric"},
        "injection": "add",
        "step_embedding": "sinusoidal",
        "gate": "copy-gate",
    },
]


def run(changes):
    model = Transformer(small_config(kernels="reference", **changes), VOCAB, rngs=nnx.Rngs(0))
    output = model(SOURCE, TARGET, key=jax.random.key(0))
    decoder, source = (
        decoding.CachedDecoder(model.decoder, Reference, 0.9, 2),
        output.stacks.get("encoder"),
    )
    state, x = (
        decoder.empty(len(SOURCE), 8, source and SOURCE.shape[1]),
        jnp.zeros((2 * len(SOURCE), 1, 16)),
    )
    if source:
        state = decoder.with_sources(state, jnp.arange(len(SOURCE)), source)
    state = decoder.begin(state, x, state.position, x[..., 0] == 0)
    states, _ = decoder.finish(decoder.step(0, state), state.looping)
    with pytest.raises(TypeCheckError):
        model.decoder(x, SOURCE >= 0)
    return losses.total_loss(output, TARGET, LossConfig(), 0), states


for changes in CONFIGS:
    jax.eval_shape(lambda: run(changes))  # noqa: B023
