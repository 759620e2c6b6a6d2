"""The Transformers of n-gram models, and where those models come from."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sut import UserError
from sut.theory.arpa import read_arpa
from sut.theory.ngram import THEOREMS, OneHead
from sut.theory.ngram_model import NGramModel, estimate

# p(a) = 0.5, p(b) = p(end) = 0.25; p(a | start) = 0.75; p(b | a) = 0.5; p(end | start a) = 0.
ARPA = """A title.

\\data\\
ngram 1=4
ngram 2=2
ngram 3=1

\\1-grams:
-99\t<s>\t-0.30103
-0.30103\ta\t-0.1760913
-0.60206\tb
-0.60206\t</s>

\\2-grams:
-0.1249387\t<s> a\t0.0791812
-0.30103\ta b

\\3-grams:
-99\t<s> a </s>

\\end\\
"""


def random_model(order, symbols, seed):
    rng = np.random.default_rng(seed)
    table = rng.random((symbols + 1,) * order)
    table[(table < 0.4) & (table < table.max(-1, keepdims=True))] = 0
    return NGramModel([""] * symbols, table / table.sum(-1, keepdims=True))


@pytest.mark.parametrize("theorem", THEOREMS)
@settings(max_examples=25)
@given(st.integers(2, 5), st.integers(1, 4), st.integers(0, 150), st.integers(0, 999))
def test_random_models(theorem, order, symbols, length, seed):
    model = random_model(order, symbols, seed)
    string = np.random.default_rng(seed).integers(symbols, size=length).tolist()
    padded = [symbols] * (order - 1) + string
    expected = [model.table[tuple(padded[t : t + order - 1])] for t in range(length + 1)]
    np.testing.assert_allclose(THEOREMS[theorem](model)(string), expected, atol=1e-5, rtol=0)


def test_each_theorem_has_its_layers_and_heads():
    built = [kind(random_model(4, 2, 0)) for kind in THEOREMS.values()]
    heads = [[len(layer.heads) for layer in x.layers] for x in built]
    assert heads == [[3], [1, 1, 1], [1], [3]]


def test_digits_hold_up_to_their_limit_and_are_refused_past_it():
    model, string = random_model(8, 2, 0), np.random.default_rng(0).integers(2, size=293).tolist()
    np.testing.assert_allclose(OneHead(model)(string), model(string), atol=1e-5, rtol=0)
    with pytest.raises(UserError, match="the limit is 293"):
        OneHead(model)([*string, 0])


def test_estimates_are_relative_frequencies():
    model = estimate(["ab", "a", "ab", "bb"], 3)
    expected = [[3 / 4, 1 / 4, 0], [0, 2 / 3, 1 / 3], [0, 0, 1], [0, 2 / 3, 1 / 3]]
    np.testing.assert_allclose(model(model.encode("aba")), expected)


def test_an_arpa_file_backs_off(tmp_path):
    (tmp_path / "lm.arpa").write_bytes(("\ufeff" + ARPA.replace("\n", "\r\n")).encode())
    model, rescaled_by = read_arpa(tmp_path / "lm.arpa")
    expected = [[0.75, 0.125, 0.125], [0.4, 0.6, 0], [1 / 3, 0.5, 1 / 6], [0.5, 0.25, 0.25]]
    np.testing.assert_allclose(model(model.encode("aab")), expected, atol=1e-6)
    assert rescaled_by < 1e-6


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ngram 2=2", "ngram 2=1", "line 16: the header"),
        ("ngram 3=1", "ngram 3=2", "whole ARPA"),
        ("a b", "a c", "line 16: 'c' is not among"),
        ("-0.60206\tb", "nan\tb", "line 11"),
        ("ngram 1=4", "ngram 1=50000", "the limit is"),
    ],
)
def test_a_bad_arpa_file_is_refused(old, new, message, tmp_path):
    (tmp_path / "lm.arpa").write_text(ARPA.replace(old, new))
    with pytest.raises(UserError, match=message):
        read_arpa(tmp_path / "lm.arpa")


def test_the_command(command, refused, tmp_path):
    text, arpa = tmp_path / "text", tmp_path / "lm.arpa"
    text.write_text("the cat sat\n\non the mat\n")
    arpa.write_text(ARPA)
    for path, symbols in ((text, 10), (arpa, 2)):
        found = json.loads(command("theory", "ngram", path, "--json").out)
        assert (found["n"], found["symbols"], list(found["theorems"])) == (3, symbols, [*THEOREMS])
        assert all(x["largest_difference"] < 1e-5 for x in found["theorems"].values())
    assert "the limit is 134,217,728" in refused("theory", "ngram", text, "-n", 8)
    text.write_text("ab" * 200)
    assert "theorem 3.3: a string has 400 symbols" in refused("theory", "ngram", text)
    assert command("theory", "ngram", text, "--theorem", "4.1").status == 0


def test_decomposed_accents_are_the_symbols_that_composed_ones_are(command, tmp_path):
    (tmp_path / "nfc.txt").write_text("caf\u00e9\n", encoding="utf-8")
    (tmp_path / "nfd.txt").write_text("cafe\u0301\n", encoding="utf-8")
    found = [
        command("theory", "ngram", tmp_path / "nfc.txt", "--test", tmp_path / name, "--json")
        for name in ("nfc.txt", "nfd.txt")
    ]
    assert found[1].status == 0
    assert found[1].out == found[0].out
