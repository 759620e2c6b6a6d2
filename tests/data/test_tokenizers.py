"""Each tokenizer, on lines and on running text."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

import sut
from sut.config.files import load_config
from sut.data.subword_vocabulary import SubwordVocabulary
from sut.data.vocabulary import END, UNKNOWN
from sut.data.word_vocabulary import WordVocabulary
from sut.tasks import make_task
from tests.support import number_pairs, write_parallel

PAIRS = number_pairs(200, 0)
TEXT = "".join(f"{a}:\n\t{b}  ✓\n\n" for a, b in dict.fromkeys(PAIRS))


def translation(folder, *settings, stored=None):
    prefix = write_parallel(folder / "train", PAIRS)
    paths = [f"data.train={prefix}", "data.valid_fraction=0.1", f"data.cache={folder}"]
    return make_task(load_config("translate-small", [*paths, *settings]), stored)


@pytest.mark.parametrize(
    ("name", "size"), [("bpe", 4000), ("unigram", 4000), ("word", 11), ("char", 18)]
)
def test_a_small_alphabet_gets_a_small_vocabulary(tmp_path, name, size):
    task = translation(tmp_path, f"data.tokenizer={name}")
    assert task.prepare()["kept"] == 180
    assert task.symbols.size == size
    assert task.decode(task.encode(" fu\u0308nf  two")) == (
        " fünf  two" if name == "char" else "fünf two"
    )
    assert (UNKNOWN in task.encode("six")) == (size < 100)
    task.store(tmp_path)
    reopened = translation(tmp_path, f"data.tokenizer={name}", stored=tmp_path)
    assert reopened.encode("fünf two") == task.encode("fünf two")


def test_a_users_model_may_have_other_special_ids(tmp_path):
    SentencePieceTrainer.train(
        sentence_iterator=iter([text for pair in PAIRS for text in pair]),
        model_prefix=str(tmp_path / "t5"),
        vocab_size=24,
        hard_vocab_limit=False,
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    theirs = SentencePieceProcessor(str(tmp_path / "t5.model"))
    task = translation(tmp_path, f"data.vocabulary={tmp_path / 't5.model'}")
    ids = task.encode("one fünf")
    assert task.spell(ids) == [*theirs.encode("one fünf", out_type=str), "</s>"]
    assert (ids[-1], task.symbols.size) == (END, len(theirs) + 1)
    assert task.decode(ids) == "one fünf"
    assert task.spell((~task.answer_tokens()).nonzero()[0]) == ["<unk>", "<s>", "<pad>"]
    with pytest.raises(sut.UserError, match="no SentencePiece model"):
        translation(tmp_path, f"data.vocabulary={tmp_path / 't5.vocab'}")
    with pytest.raises(sut.UserError, match="loses line breaks"):
        make_task(load_config("text-small", [f"data.vocabulary={tmp_path / 't5.model'}"]))


@given(st.text("ab \n\t", max_size=20), st.sampled_from(["word", "char"]))
def test_running_text_loses_no_white_space(text, unit):
    vocabulary = WordVocabulary.train([text], 100, unit, running=True)
    assert vocabulary.decode_running(vocabulary.encode_running(text)) == text


@pytest.mark.parametrize("name", ["char", "word", "bpe", "unigram"])
def test_blocks_are_the_text_and_a_continuation_joins_its_prompt(tmp_path, name):
    (path := tmp_path / "book.txt").write_bytes(("\ufeff" + TEXT).replace("\n", "\r\n").encode())
    settings = {"train": path, "cache": tmp_path, "tokenizer": name, "block_size": 16}
    task = make_task(load_config("text-small", {"data": settings}))
    blocks, cut = task.held_out("valid").inputs, int(0.9 * len(TEXT))
    assert "".join(blocks) == TEXT[cut:]
    training = task.examples("train").target
    assert task.decode(training.tokens.tolist()) == TEXT[:cut]
    assert set(training.lengths[:-1]) == {16} == set(task.examples("valid").target.lengths[:-1])
    more = " two:\n"
    assert task.decode_after(task.encode("\none"), task.encode_target(more)) == more
    bits = task.score_likelihood(-8 * math.log(2), 1, [" one", "\n"])["bits_per_character"]
    assert bits == pytest.approx(8 / 5)


def text_task(folder, preset="text-small", **settings):
    (path := folder / "book.txt").write_text(TEXT, encoding="utf-8")
    data = {"train": path, "valid": path, "cache": folder, **settings}
    return make_task(load_config(preset, {"data": data}))


def like_llama(folder, **options):
    """It adds a space at the start, and keeps all other white space."""
    SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.split("\n")),
        model_prefix=str(folder / "llama"),
        **{"model_type": "bpe", "vocab_size": 320, "hard_vocab_limit": False, "minloglevel": 2},
        **{"remove_extra_whitespaces": False, "user_defined_symbols": list("\n\tabc")},
        **{"normalization_rule_name": "identity", "byte_fallback": True} | options,
    )
    return folder / "llama.model"


@pytest.mark.parametrize(
    ("name", "text", "bits"),
    [
        ("char", "o漢字", 2 * 24),
        ("word", " one qqq", 8 * 5),
        ("bpe", "漢字", 0),
        ("bpe", "a▁b", 80),
    ],
)
def test_a_sure_model_still_pays_for_what_its_tokens_leave_out(tmp_path, name, text, bits):
    scores = text_task(tmp_path, tokenizer=name).score_likelihood(0, 2, [text])
    assert scores["bits_per_character"] == pytest.approx(bits / len(text))
    assert scores["perplexity"] == pytest.approx(2 ** (bits / 2))


def test_the_perplexity_of_lines_pays_for_unknown_words(tmp_path):
    task = text_task(tmp_path, "language-small", tokenizer="word")
    assert task.score_likelihood(0, 4, ["one qqq two"])["perplexity"] == pytest.approx(2**8)


def test_a_users_model_pays_for_its_unknown_pieces_and_its_normalising(tmp_path):
    (rule := tmp_path / "lower.tsv").write_text("4F\t6F\n")  # From O to o.
    model = like_llama(tmp_path, byte_fallback=False, normalization_rule_tsv=str(rule))
    vocabulary = text_task(tmp_path, vocabulary=model).vocabulary
    assert [vocabulary.lost_bits(x) for x in ("one", "one 漢字", "One")] == [0, 8 * 7, 48 + 16]
    assert sum(vocabulary.tokenise("one 漢字 two")[1]) == 10


def test_no_space_is_added_where_a_text_is_cut_or_continued(tmp_path):
    task = text_task(tmp_path, vocabulary=like_llama(tmp_path), block_size=7)
    for split in ("train", "valid"):
        pieces = task.spell(task.examples(split).target.tokens.tolist())
        assert "".join(pieces).replace("▁", " ") == TEXT
    assert set(task.examples("valid").target.lengths[:-1]) == {7}
    assert task.encode("one") + task.encode_target(" two") == task.encode("one two")


@pytest.mark.parametrize("pieces", ["bpe", "unigram"])
def test_bytes_spell_the_rare_characters_of_too_large_an_alphabet(pieces):
    lines = [f"one two {chr(0x4E00 + n)}{chr(0x5E00 + n)}" for n in range(200)]
    vocabulary = SubwordVocabulary.train(lines, 300, pieces)
    assert len(vocabulary) <= 300
    assert [vocabulary.decode(ids) for ids in vocabulary.encode(lines)] == lines
    assert "<0x" not in "".join(vocabulary.spell(vocabulary.encode(["one two"])[0]))


def test_an_earlier_vocabulary_of_characters_keeps_its_spelling():
    stored = b'{"format_version":1,"unit":"char","running":false,"tokens":[" ","#"]}'
    assert WordVocabulary(stored).encode([" #  #"]) == [[4, 3, 4, END]]
