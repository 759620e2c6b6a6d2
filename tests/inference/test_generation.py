"""What users expect of a generator: batches, streams, stop strings and settings for one call."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sut
from sut.config.files import load_config
from sut.data.pretrained_vocabulary import PretrainedVocabulary
from sut.errors import DivergedError
from sut.inference import stops
from sut.inference.answers import answer_text
from sut.inference.continuations import ContinuationScorer
from sut.inference.streaming import pieces
from sut.model.weights import weights_of
from sut.tasks import make_task
from sut.tasks.codec import Codec, SpacedPrompt
from tests.data.tokenizer_files import like_gpt, like_llama, save
from tests.support import randomised

TEXT = "the cat sat on the mat, and the dog ate the fish.\nGrüße aus Köln, 猫と犬。\n"
PROMPTS = [
    "the cat",
    "Grüße",
    "the dog ate the",
    "on",
    "the mat, and",
    "fish.",
    "猫",
    "the cat ",
    "a",
]
SETTINGS = {
    "data": {"vocabulary_size": 300, "block_size": 16, "valid_fraction": 0.1},
    "model": {
        "width": 16,
        "halting_bias": -2,
        "threshold": 0.7,
        "attention": {"heads": 2, "head_dim": 4},
        "feed_forward": {"experts": 1, "top_k": 1, "hidden": 8},
    },
    "train": {"updates": 1, "batch_tokens": 32, "validation_examples": 1},
    "decode": {"max_new_tokens": 24, "temperature": 1},
    "eval": {"batch_tokens": 64},
}
short = st.text("ab é", max_size=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    (folder / "text.txt").write_text("".join(f"{n} {TEXT}" for n in range(30)), encoding="utf-8")
    sut.train("lm-small", SETTINGS | {"data.train": folder / "text.txt"}, out=folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def trained(folder):
    """With large random weights, so that depths vary and bytes come as often as words."""
    model = sut.load(folder)
    return model.with_weights(weights_of(randomised(model.module)), [1])


@given(
    st.lists(short.filter(bool), min_size=1, max_size=3), st.lists(short, min_size=1, max_size=9)
)
def test_the_automaton_stops_at_the_first_token_that_completes_a_string(strings, tokens):
    table = stops.automaton(strings, [token.encode() for token in tokens])
    for state, skipped in ((stops.EMPTY, ""), (stops.BEFORE_SPACE, " ")):
        for count in range(1, len(tokens) + 1):
            state, text = table[state, count - 1], "".join(tokens[:count]).removeprefix(skipped)
            assert (state == stops.STOPPED) == any(x in text for x in strings)


class Bytes(Codec):
    streams = True

    def decode(self, ids):
        return bytes(ids).decode(errors="replace")

    def token_bytes(self):
        return [bytes([n]) for n in range(256)]


@given(st.text("ab é猫", max_size=12), st.lists(short.filter(bool), max_size=3))
def test_pieces_never_split_a_character_or_show_part_of_a_stop_string(text, strings):
    tokens = list(text.encode())
    found = list(pieces(Bytes(), [], (tokens[:n] for n in range(len(tokens) + 1)), strings))
    assert "".join(found) == stops.before_stop(text, strings)
    assert strings or found == list(text)


def test_a_stop_string_may_end_in_the_space_that_a_line_loses():
    class Line(Bytes):
        def decode(self, ids):
            return super().decode(ids).strip()

    assert answer_text(Line(), [], list(b"He left. "), [". "]) == "He left"
    assert answer_text(Line(), [], list(b"He left. "), ["!"]) == "He left."


@pytest.mark.parametrize("stop", ["\n", " ", "a, b", "null", "see, http://x"])
def test_any_string_can_be_a_stop(stop):
    for given_stop in (stop, [stop]):
        assert load_config("lm-small", {"decode.stop": given_stop}).decode.stop == (stop,)
    assert load_config("lm-small", ["decode.stop=,"]).decode.stop == (",",)
    assert load_config("lm-small", {"decode": {"stop": None}}).decode.stop == ()


def test_a_sample_is_the_same_alone_and_in_any_batch_and_order(trained):
    outputs = trained.generate(PROMPTS)
    assert outputs == [trained.generate([prompt])[0] for prompt in PROMPTS]
    assert outputs == trained.generate(PROMPTS[::-1])[::-1]
    first, again = trained.generate(PROMPTS[:1] * 2)
    assert first == outputs[0] != again
    assert len(np.unique(next(trained.answer(trained.encode(PROMPTS))).depths["decoder"])) > 3


@pytest.mark.parametrize("settings", [{}, {"temperature": 0, "beam": 3}])
def test_a_stream_gives_what_generate_gives_while_it_is_made(trained, settings):
    found = [list(trained.stream(prompt, **settings)) for prompt in PROMPTS]
    assert max(map(len, found)) > 3
    assert ["".join(x) for x in found] == [trained.generate([x], **settings)[0] for x in PROMPTS]


@pytest.mark.parametrize("settings", [{}, {"temperature": 0, "beam": 3}])
def test_logits_that_are_not_finite_give_an_error_and_no_empty_answer(trained, settings):
    broken = trained.with_weights({name: x * np.nan for name, x in trained.weights.items()}, [1])
    with pytest.raises(DivergedError, match="not finite"):
        broken.generate(PROMPTS, **settings)
    with pytest.raises(DivergedError, match="not finite"):
        list(broken.stream(PROMPTS[0], **settings))


def test_continuations_are_not_ranked_by_likelihoods_that_are_not_finite(trained):
    broken = trained.with_weights({name: x * np.nan for name, x in trained.weights.items()}, [1])
    with pytest.raises(DivergedError, match="not finite"):
        ContinuationScorer(broken)([([5], [6, 7])])


def test_a_stop_string_ends_the_work_and_is_left_out(trained):
    whole = trained.generate(PROMPTS[:1])[0]
    stop = next(whole[n : n + 2] for n in range(3, 20) if "\ufffd" not in whole[n : n + 2])
    assert trained.generate(PROMPTS[:1], stop=stop) == [whole.partition(stop)[0]]
    assert "".join(trained.stream(PROMPTS[0], stop=[stop, ", "])) == stops.before_stop(
        whole, [stop, ", "]
    )
    decode = trained.config.decode.model_copy(update={"stop": (stop,)})
    (answers,) = trained.answer(ids := trained.encode(PROMPTS[:1]), decode=decode)
    tokens = [x for x in answers.tokens[0].tolist() if x >= 0]
    assert stop in trained.task.decode_after(ids[0], tokens)
    assert stop not in trained.task.decode_after(ids[0], tokens[:-1])


def test_a_prompt_that_ends_in_a_space_goes_on_with_a_word_that_has_one(trained):
    (ids,) = trained.encode(["the cat "])
    assert isinstance(ids, SpacedPrompt)
    assert ids == trained.encode(["the cat"])[0]
    for answers in trained.answer([ids] * 4):
        assert all(
            x.startswith("▁") or x == "<0x20>" for x in trained.task.spell(answers.tokens[:, 0])
        )
        whole = trained.task.decode([*ids, *answers.tokens[0, :2]])
        assert whole == "the cat " + answers.text(trained.task, ids, answers.tokens[0, :2])


def test_a_new_threshold_temperature_or_prompt_compiles_nothing(trained):
    before = trained.generate(["the"], top_p=0.9)
    with jax.no_tracing():
        for settings in ({"threshold": 0.2}, {"temperature": 0.3}, {"top_p": 0.5}, {"seed": 4}):
            assert trained.generate(["the"], **{"top_p": 0.9} | settings) != before
        trained.generate(["the cat sat on the "], top_p=0.9)


def test_steps_and_threshold_hold_for_one_call(trained, folder):
    usual, settings = trained.generate(PROMPTS[:1]), {"steps": 2, "threshold": 1}
    other = sut.load(folder, {"model": settings}).with_weights(trained.weights, [1])
    assert trained.generate(PROMPTS[:1], **settings) == other.generate(PROMPTS[:1]) != usual
    assert trained.generate(PROMPTS[:1]) == usual


def test_a_changed_weight_is_packed_again(trained):
    model, name = (
        trained.with_weights(dict(trained.weights), [1]),
        "decoder.blocks.0.feed_forward.up.kernel",
    )
    before = model.generate(["the"], max_new_tokens=24)
    model.weights[name] = -3 * model.weights[name]
    assert model.generate(["the"]) != before


def test_a_cache_too_large_for_memory_is_refused_and_a_large_one_gets_fewer_slots(
    trained, monkeypatch
):
    trained.generate(["the"])
    ((packed, _),) = trained._generator._packed.values()
    packed = sum(x.nbytes for x in jax.tree.leaves(packed))
    monkeypatch.setattr(trained.partitioner, "memory", 1e6)
    with (
        jax.no_tracing(),
        pytest.raises(sut.ResourceError, match=r"KV cache.*decode.max_new_tokens"),
    ):
        trained.generate(["the"], max_new_tokens=60000)
    monkeypatch.setattr(trained.partitioner, "memory", 4 * trained.parameters + packed + 20_000)
    assert len(list(trained.answer(trained.encode(PROMPTS)))) == 2


@pytest.mark.slow
def test_predict_streams_what_it_would_print_and_names_a_bad_line(command, folder, refused):
    lines = b"the cat\n\nthe cat\n"
    whole = command("predict", folder, "eval.batch_tokens=16", stdin=lines)
    streamed = command("predict", folder, "--stream", stdin=lines + b"cat " * 999)
    assert (streamed.status, streamed.out) == (2, whole.out)
    assert "line 4" in streamed.err
    assert "--json" in refused("predict", folder, "--stream", "--json")
    assert "not empty" in refused("predict", folder, 'decode.stop=[""]')


def test_a_character_that_is_cut_short_takes_no_other_with_it(tmp_path):
    settings = {"data.vocabulary": save(tmp_path, like_llama())}
    task = make_task(load_config("lm-small", settings))
    answer = task.encode_target(" two\n猫犬")[:-1]
    assert task.decode_after(task.encode("one猫"), answer) == " two\n猫\ufffd"


@pytest.mark.parametrize("spec", [like_gpt, like_llama])
def test_the_bytes_of_a_texts_tokens_are_the_text(spec, tmp_path):
    path = save(tmp_path, spec())
    vocabulary = PretrainedVocabulary.open(
        path, path.with_name("tokenizer_config.json"), None, None
    )
    ids = vocabulary.encode_continuation(" " + TEXT)
    assert b"".join(vocabulary.token_bytes[n] for n in ids) == f" {TEXT}".encode()
