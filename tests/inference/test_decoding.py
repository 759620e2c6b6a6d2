"""The cached decoder and beam search, against teacher forcing."""

import itertools
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sut.config import DecodeConfig
from sut.inference import search as searching
from sut.inference.sampling import sample
from sut.kernels import select_kernels
from sut.model import PADDING, VocabSpec
from sut.model.decoding import CachedDecoder
from sut.model.weights import abstract_model
from tests.support import random_ids, randomised, small_config

END, WORDS = 1, (2, 3, 4)
ALLOWED = np.arange(6) % 5 > 0  # Neither the start token nor the spare last one.
DENSE = {"attention": {"heads": 2, "head_dim": 4, "window": 2}, "feed_forward": {"hidden": 12}}
MODELS = {
    "post-norm SUT": {"halting_bias": -2},
    "pre-norm UT": {**DENSE, "norm": "pre", "halting_bias": -1},
    "Transformer": {**DENSE, "tied": False, "halting": False, "steps": 2},
    "ACT, rotary, sigmoid, SwiGLU, RMSNorm": {
        "halting_rule": "act",
        "norm_type": "rms",
        "attention": {"heads": 2, "head_dim": 4, "positions": "rotary"},
        "feed_forward": {"experts": 3, "hidden": 8, "router": "sigmoid", "activation": "swiglu"},
    },
    "PonderNet, no positions, linear, ReLU": {
        "halting_rule": "ponder",
        "attention": {"heads": 2, "head_dim": 4, "positions": "none"},
        "feed_forward": {"experts": 3, "hidden": 8, "router": "linear", "activation": "relu"},
    },
    "adapters, grouped heads, sandwich": {
        "adapter_rank": 2,
        "steps": 3,
        "norm": "sandwich",
        "halting_bias": -1,
        "attention": {"heads": 2, "kv_heads": 1, "head_dim": 4, "positions": "rotary"},
        "feed_forward": {"hidden": 12},
    },
    "adapters, experts, biases, learned steps, prelude, coda": {
        "adapter_rank": 2,
        "steps": 3,
        "prelude": 1,
        "coda": 1,
        "step_embedding": "learned",
        "attention": {"experts": 2, "heads": 2, "head_dim": 4, "positions": "none"},
    },
    "adapters, relative": {**DENSE, "adapter_rank": 2, "steps": 3},
    "convergence": {**DENSE, "halting_rule": "convergence", "norm": "pre"},
    "injection, step embedding, copy gate, geometric": {
        "attention": {"heads": 2, "head_dim": 4, "positions": "geometric"},
        "feed_forward": {"hidden": 12},
        "injection": "add",
        "step_embedding": "sinusoidal",
        "gate": "copy-gate",
        "norm": "pre",
        "halting_bias": -1,
    },
}


@cache
def model_of(name):
    return randomised(abstract_model(small_config(**MODELS[name]), VocabSpec(6, start=0, end=END)))


@jax.jit
def teacher_forced(model, source, target, threshold):
    output = model(source, target, threshold=threshold)
    return jax.nn.log_softmax(output.logits), output.stacks["decoder"].depth


@jax.jit
def token_by_token(model, source, target, threshold):
    """Each row goes on as soon as its token halts, so one pass has rows at different steps."""
    decoder, (rows, length) = (
        CachedDecoder(model.decoder, select_kernels(), threshold, 1),
        target.shape,
    )
    state = decoder.empty(rows, length, source.shape[1])
    state = decoder.with_sources(state, jnp.arange(rows), model.encode(source, threshold=threshold))
    previous, lengths = jnp.pad(target, ((0, 0), (1, 0))), (target != PADDING).sum(1, keepdims=True)

    def advance(now):
        state, position, log_p, depths = now
        x = model.embed(jnp.take_along_axis(previous, position, 1), positions=position)
        state = decoder.begin(state, x, position, ~state.looping & (position < lengths))
        passes = model.config.steps if model.config.tied and not decoder.mixes_steps else 1
        state = jax.lax.fori_loop(0, passes, decoder.step, state)
        is_ready = ~state.looping & (position < lengths)
        output, state = decoder.finish(state, is_ready)
        at = jnp.arange(rows)[:, None], jnp.where(is_ready, position, length)
        log_p = log_p.at[at].set(jax.nn.log_softmax(model.embedding.attend(output)))
        return state, position + is_ready, log_p, depths.at[at].set(state.depth)

    start = (state, 0 * lengths, jnp.zeros((rows, length, 6)), jnp.zeros((rows, length), int))
    return jax.lax.while_loop(lambda now: (now[1] < lengths).any(), advance, start)[2:]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_cached_decoding_gives_the_log_probabilities_of_teacher_forcing(name):
    source, target = random_ids([6, 2, 4], 6), random_ids([9, 9, 4], 9, seed=1)
    real, mixed_depths = target != PADDING, 0
    for threshold in (0.1, 0.3, 0.5, 0.7, 0.9, 0.97, 0.99, 0.999, 1.0):
        expected, depths = teacher_forced(model_of(name), source, target, threshold)
        log_p, cached_depths = token_by_token(model_of(name), source, target, threshold)
        np.testing.assert_allclose(log_p[real], expected[real], atol=1e-4)
        np.testing.assert_array_equal(cached_depths, depths)
        mixed_depths += len(np.unique(depths[0])) > 1
    assert mixed_depths or name == "Transformer"


@pytest.mark.slow
def test_only_an_adapted_relative_table_keeps_rows_at_one_step():
    names = [name for name in MODELS if name.startswith("adapters")]
    decoders = [CachedDecoder(model_of(x).decoder, select_kernels(), 0.5, 1) for x in names]
    assert [decoder.mixes_steps for decoder in decoders] == [True, True, False]


@partial(jax.jit, static_argnames="config")
def search(model, source, config):
    return searching.search(model, source, config, ALLOWED, 0.7).best


def forced_scores(model, source, targets):
    """For one source and rows of targets: their log-probabilities, in total and by token."""
    log_p, depths = teacher_forced(model, np.repeat(source[None], len(targets), 0), targets, 0.7)
    picked = np.take_along_axis(np.asarray(log_p), targets[..., None], -1)[..., 0]
    return picked.sum(1, where=targets != PADDING), log_p, depths


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [0.0, 2.0])
def test_a_wide_beam_finds_what_exhaustive_search_finds(penalty):
    model, sources = model_of("pre-norm UT"), random_ids([6, 2, 4, 5, 1, 3], 6)
    config = DecodeConfig(beam=36, length_penalty=penalty, length_ratio=0, length_extra=4)
    found = jax.device_get(search(model, sources, config))
    answers = [(*words, END) for n in range(4) for words in itertools.product(WORDS, repeat=n)]
    targets = np.array([answer + (PADDING,) * (4 - len(answer)) for answer in answers], np.int32)
    for row, source in enumerate(sources):
        totals, _, depths = forced_scores(model, source, targets)
        best = np.argmax(totals / (targets != PADDING).sum(1) ** penalty)
        assert found.tokens[row].tolist() == targets[best].tolist()
        assert found.depths[row].tolist() == depths[best].tolist()
        assert found.log_probability[row] == pytest.approx(totals[best], abs=1e-4)


@pytest.mark.slow
def test_a_beam_of_one_is_greedy_and_stops_at_the_limit_of_its_own_source():
    model, lengths = model_of("pre-norm UT"), [6, 2, 4]
    sources = random_ids(lengths, 6)
    found = search(model, sources, DecodeConfig(beam=1, length_ratio=1, length_extra=3))
    log_p, _ = teacher_forced(model, sources, found.tokens, 0.7)
    greedy = np.where(ALLOWED, log_p, -np.inf).argmax(-1)
    for row, tokens in enumerate(found.tokens.tolist()):
        end = tokens.index(END)
        assert tokens[:end] == greedy[row, :end].tolist()
        assert end == lengths[row] + 2 or (end < lengths[row] + 2 and greedy[row, end] == END)


@pytest.mark.slow
def test_a_sentence_is_decoded_the_same_alone_and_in_a_batch():
    model, config = model_of("pre-norm UT"), DecodeConfig(beam=3, length_penalty=2, length_extra=2)
    sources = random_ids([9, 2, 0, 4], 9)
    together = search(model, sources, config)
    assert (together.tokens[2] == PADDING).all()
    for row in (1, 3):
        alone = search(model, sources[row : row + 1, :4], config).tokens[0]
        assert (alone != PADDING).sum() > 2
        assert alone[alone != PADDING].tolist() == [t for t in together.tokens[row] if t != PADDING]


@partial(jax.jit, static_argnames=("config", "slots"))
def whole_search(model, source, config, slots=None):
    return searching.search(model, source, config, ALLOWED, 0.7, slots=slots)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["encoder-decoder", "decoder"])
def test_prompts_that_wait_for_a_slot_get_the_answers_of_one_at_a_time(layout):
    config = small_config(**MODELS["pre-norm UT"] | {"halting_bias": -4}, layout=layout, steps=6)
    model = randomised(abstract_model(config, VocabSpec(6, start=0, end=END)))
    decode = DecodeConfig(beam=2, length_penalty=2, length_extra=2)
    sources = random_ids([9, 2, 0, 4, 1, 7, 3, 3, 8, 1, 5, 0], 9)
    alone, order = whole_search(model, sources, decode, 1), np.roll(np.arange(12), 5)[::-1]
    assert len(np.unique(alone.best.depths)) > 3
    found = whole_search(model, sources[order], decode, 5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b[order], atol=1e-5), found, alone)


@pytest.mark.slow
def test_the_work_and_truncation_of_a_wide_beam_are_those_of_every_prefix():
    model, sources = model_of("pre-norm UT"), random_ids([6, 2, 0, 5, 1, 3], 6)
    # So harsh a penalty leaves every prefix hopeful.
    config = DecodeConfig(beam=36, length_penalty=5, length_ratio=0, length_extra=4)
    found = jax.device_get(whole_search(model, sources, config))
    targets = np.array([(*words, END) for words in itertools.product(WORDS, repeat=3)], np.int32)
    assert found.truncated.tolist() == [True, True, False, True, True, True]
    assert not found.searched[2].any()
    for row in (0, 1):
        _, _, depths = forced_scores(model, sources[row], targets)
        # Position n has 3 ** n prefixes, each shared by 3 ** (3 - n) of the targets.
        assert (found.searched[row] > 0).sum(0).tolist() == [1, 3, 9, 27]
        assert (
            found.searched[row].sum(0).tolist()
            == (depths.sum(0) // np.array([27, 9, 3, 1])).tolist()
        )


@pytest.mark.slow
def test_an_nbest_list_is_the_top_of_exhaustive_search():
    model, sources = model_of("pre-norm UT"), random_ids([6, 2, 4, 5, 1, 3], 6)
    config = DecodeConfig(beam=36, nbest=5, length_penalty=0, max_new_tokens=3)
    found = jax.device_get(whole_search(model, sources, config)).nbest
    answers = [(*words, END) for n in range(4) for words in itertools.product(WORDS, repeat=n)]
    targets = np.array([answer + (PADDING,) * (4 - len(answer)) for answer in answers], np.int32)
    for row, source in enumerate(sources):
        totals = forced_scores(model, source, targets)[0]
        best = np.argsort(-totals)[:5]
        assert found.tokens[row].tolist() == targets[best].tolist()
        np.testing.assert_allclose(found.log_probability[row], totals[best], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 0.5}, [1, 25, 9, 1]),
        ({"temperature": 1, "top_k": 2}, [0, 5, 3, 0]),
        ({"temperature": 1, "top_p": 0.4}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.85}, [0, 5, 3, 0]),
    ],
)
def test_samples_have_the_right_distribution(settings, expected):
    log_p, number = jnp.log(jnp.array([[0.1, 0.5, 0.3, 0.1]] * 4000)), jnp.arange(4000)
    draw = jax.jit(lambda: sample(log_p, DecodeConfig(**settings), number // 50, number % 50))
    counts = np.bincount(draw(), minlength=4)
    np.testing.assert_allclose(counts / 4000, np.divide(expected, sum(expected)), atol=0.025)
    assert ((counts > 0) == np.greater(expected, 0)).all()
