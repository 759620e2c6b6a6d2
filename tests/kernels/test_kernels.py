"""Every back end against the plain reference, forward and backward."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sut.kernels import Experts, ExpertWeights, Pairs, resolve_kernels, select_kernels, tpu_matmul
from sut.kernels.gpu import Fused
from sut.kernels.gpu.tuning import Blocks, Tuning, tuning_for
from sut.kernels.grouped import Grouped, ragged_dot
from sut.kernels.grouping import cut_into_tiles, max_tiles, sort_into_groups
from sut.kernels.reference import Reference
from sut.kernels.tiled import Tiled, TileSizes

BATCH, LENGTH, WIDTH, HIDDEN, EXPERTS, K = 3, 13, 20, 24, 5, 2
SMALL_TILES = TileSizes(tokens=8, expert=8, sequence=4, attention=8)
PLATFORM = jax.default_backend()
SMALL_BLOCKS = tuning_for(jax.devices()[0])._replace(
    **{name: Blocks(16, 16, 32) for name, x in Tuning()._asdict().items() if isinstance(x, Blocks)},
    row_elements=1024,
    sorted_at_once=32,
    cores=4,
)
BACK_ENDS = {
    "reference": Reference,
    "tiled": Tiled,
    "small tiles": partial(Tiled, sizes=SMALL_TILES),
    "ragged_dot": partial(Grouped, matmul=ragged_dot, sizes=SMALL_TILES),
    "gpu": partial(Fused, tuning=SMALL_BLOCKS),
    "megablox": partial(
        Grouped, matmul=partial(tpu_matmul.grouped_matmul, interpret=PLATFORM != "tpu")
    ),
}
if resolve_kernels("auto") == "native":
    BACK_ENDS["native"] = select_kernels("native")
SPARSE = [name for name in BACK_ENDS if name != "reference"]


def everything(kernels, floats, mask, chosen):
    """Each operation of the interface, feeding the next."""
    live = kernels(mask)
    x = live.map(
        lambda x: x * floats["scale"][None] / jnp.linalg.norm(x + 1, axis=1, keepdims=True),
        floats["x"],
    )
    pairs = live.map_experts(Experts([floats["up"]]), chosen, Pairs(x[:, :, None]))
    pairs = live.update_by_sequence(
        lambda pairs, gates, own: jnp.tanh(pairs) * gates[..., None] * own[:, None, None],
        pairs,
        floats["gates"],
        floats["by_sequence"],
    )
    y = live.map_experts(Experts([floats["down"]]), chosen, Pairs(pairs, floats["gates"]))
    both = Experts(
        [floats["down"]._replace(kernel=floats["down"].kernel[:, :WIDTH]), floats["up"]],
        lambda x, _: jnp.sin(x),
    )
    z = live.map_experts(both, chosen, Pairs(x[:, :, None], floats["gates"]))
    z = live.linear(z, floats["down"].kernel[1], floats["scale"]) / 5
    return live.update(lambda old, y, z: old * y + z, floats["old"], y, z)


@cache
def both_passes(name):
    def run(floats, mask, chosen, cotangent):
        output, pull_back = jax.vjp(lambda f: everything(BACK_ENDS[name], f, mask, chosen), floats)
        return output, pull_back(cotangent)[0]

    return jax.jit(run)


def random_case(seed, live_share=0.7):
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    floats = {
        "x": normal(BATCH, LENGTH, WIDTH),
        "old": normal(BATCH, LENGTH, WIDTH),
        "scale": normal(WIDTH),
        "by_sequence": normal(BATCH, HIDDEN),
        "gates": normal(BATCH, LENGTH, K),
        "up": ExpertWeights(normal(EXPERTS, WIDTH, HIDDEN), normal(EXPERTS, HIDDEN)),
        "down": ExpertWeights(normal(EXPERTS, HIDDEN, WIDTH) / 5),
    }
    chosen = rng.random((BATCH, LENGTH, EXPERTS)).argsort(-1)[..., :K].astype(np.int32)
    return floats, rng.random((BATCH, LENGTH)) < live_share, chosen, normal(BATCH, LENGTH, WIDTH)


def assert_same(actual, expected):
    jax.tree.map(
        partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4, equal_nan=False), actual, expected
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", SPARSE)
@settings(max_examples=8)
@given(seed=st.integers(0, 10**6), live_share=st.sampled_from([0, 0.1, 0.5, 1]))
def test_matches_the_reference(name, seed, live_share):
    case = random_case(seed, live_share)
    assert_same(both_passes(name)(*case), both_passes("reference")(*case))


@pytest.mark.parametrize("name", SPARSE)
def test_an_expert_with_no_tokens_and_one_with_all(name):
    floats, _, chosen, cotangent = random_case(0)
    chosen = np.stack([np.full_like(chosen[..., 0], 3), chosen[..., 0] % 2], -1)
    rest = (np.ones((BATCH, LENGTH), bool), chosen, cotangent)
    expected = both_passes("reference")(floats, *rest)
    if name != "ragged_dot":  # It multiplies by every expert, which is why it is only a baseline.
        floats = random_case(0)[0]  # New arrays: the call above may still be reading the old.
        for weight in jax.tree.leaves([floats["up"], floats["down"]]):
            weight[[2, 4]] = np.nan  # An expert that is truly skipped cannot leak this.
    output, gradients = both_passes(name)(floats, *rest)
    assert_same((output, gradients), expected)
    assert not np.asarray(gradients["up"].kernel)[[2, 4]].any()
    assert np.asarray(gradients["up"].kernel)[3].all()


@pytest.mark.parametrize("name", BACK_ENDS)
def test_garbage_at_dead_tokens_reaches_nothing(name):
    floats, mask, *rest = random_case(1)
    expected = both_passes(name)(floats, mask, *rest)
    floats = {**floats, "x": floats["x"].copy(), "gates": floats["gates"].copy()}
    floats["x"][~mask] = floats["gates"][~mask] = np.nan
    assert_same(both_passes(name)(floats, mask, *rest), expected)
    np.testing.assert_array_equal(expected[0][~mask], floats["old"][~mask])


@pytest.mark.slow
@pytest.mark.parametrize("live_tokens", [0, 8, 24])
def test_the_tile_loop_runs_only_for_live_tokens(live_tokens):
    rows_seen = []

    def double(x):
        jax.debug.callback(lambda x: rows_seen.append(len(x)), x)
        return 2 * x

    mask = (np.random.default_rng(0).permutation(64) < live_tokens).reshape(4, 16)
    result = Tiled(jnp.asarray(mask), SMALL_TILES).map(double, jnp.ones((4, 16)))
    jax.effects_barrier()
    np.testing.assert_array_equal(result, 2 * mask)
    assert sum(rows_seen) == live_tokens


@pytest.mark.slow
def test_the_gradient_takes_no_more_memory_with_more_experts():
    def scratch_bytes(experts):
        def loss(kernel, x, chosen):
            live = Tiled(jnp.ones((1, 4096), bool))
            return (live.map_experts(Experts([ExpertWeights(kernel)]), chosen, Pairs(x)) ** 2).sum()

        shapes = [
            ((experts, 64, 64), "float32"),
            ((1, 4096, 1, 64), "float32"),
            ((1, 4096, 2), "int32"),
        ]
        program = (
            jax.jit(jax.grad(loss)).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes)).compile()
        )
        return program.memory_analysis().temp_size_in_bytes

    assert scratch_bytes(32) < 1.5 * scratch_bytes(4)


@settings(max_examples=25)
@given(st.lists(st.integers(0, 4), min_size=20, max_size=20))
def test_tiles_cover_each_item_of_each_group_once(group):
    group = np.array(group, np.int32)
    order, sizes = jax.jit(sort_into_groups, static_argnums=1)(group, 4)
    tiles = jax.device_get(
        jax.jit(cut_into_tiles, static_argnums=(1, 2))(sizes, 3, max_tiles(20, 4, 3))
    )
    covered = [(g, i) for g, a, b in zip(*tiles[1:], strict=True) for i in np.asarray(order)[a:b]]
    assert covered == sorted((g, i) for i, g in enumerate(group) if g < 4)
    assert tiles.used == (tiles.stop > tiles.start).sum()


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match="dense"):
        select_kernels("dense")
