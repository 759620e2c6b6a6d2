"""Outputs and gradients against the float64 cases in `reference/`, on every back end."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from sut.config import ModelConfig
from sut.kernels import resolve_kernels
from sut.model import Stack

CASES = sorted((Path(__file__).parents[1] / "reference").glob("*.npz"))


def assert_close(actual, expected, name):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0, err_msg=name)


def stored_name(path):
    """The name that a case gives to the parameter at this path in the stacks."""
    stack, *parts = [str(part) for part in path if part not in ("blocks", 0, "residuals", "loop")]
    return "/".join([stack, *["halt" if part == "head" else part for part in parts]])


def test_there_are_cases():
    assert CASES


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [resolve_kernels("auto"), "reference"])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_outputs_and_gradients_match(path, kernels):
    case = dict(np.load(path))
    config = ModelConfig(**json.loads(str(case["config"])), kernels=kernels)

    def build():
        rngs = nnx.Rngs(0)
        decoder = Stack(config, causal=True, cross=True, rngs=rngs)
        return nnx.Dict(encoder=Stack(config, rngs=rngs), decoder=decoder)

    graph, state = nnx.split(nnx.eval_shape(build))
    paths = [path for path, _ in nnx.to_flat_state(state)]
    weights = {stored_name(p): case[f"param/{stored_name(p)}"].astype(np.float32) for p in paths}

    def run(weights):
        flat = [(p, old.replace(weights[stored_name(p)])) for p, old in nnx.to_flat_state(state)]
        stacks = nnx.merge(graph, nnx.from_flat_state(flat))
        encoded = stacks["encoder"](case["input/source"], case["input/source_mask"])
        decoded = stacks["decoder"](case["input/target"], case["input/target_mask"], encoded)
        total = (decoded.states * case["input/cotangent"]).sum()
        return total, {"encoder": encoded, "decoder": decoded}

    with jax.default_matmul_precision("highest"):
        gradients, outputs = jax.jit(jax.grad(run, has_aux=True))(weights)

    for name, output in outputs.items():
        real = np.asarray(output.mask)
        assert_close(np.asarray(output.states)[real], case[f"expected/{name}/output"][real], name)
        assert_close(output.remaining, case[f"expected/{name}/remaining"], f"{name}/remaining")
    for name in (key.removeprefix("param/") for key in case if key.startswith("param/")):
        # A single expert's router has no effect, so the model has no weights for it.
        assert name in gradients or "/router/" in name
        assert_close(gradients.get(name, 0), case[f"grad/{name}"], f"grad/{name}")
