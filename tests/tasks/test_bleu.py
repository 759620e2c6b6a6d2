"""Scores that suit the language."""

import json
import unicodedata
from unittest.mock import Mock

import numpy as np
import pytest
import sacrebleu

from sut import UserError
from sut.config import Config
from sut.config.files import load_config
from sut.inference.comparison import paired_test
from sut.tasks import make_task
from sut.tasks.bleu import usual_tokenizer

CHINESE, JAPANESE = "今天天气很好我们出去", "今日は天気が良いので出かけます"
THAI, GERMAN = "วันนี้อากาศดีมาก", "Die Bären überqueren fünf schöne Flüsse."


def task_of(*settings):
    return make_task(load_config("translate-small", settings))


@pytest.mark.parametrize(
    ("tokenizer", "languages"),
    [
        ("zh", "zh ZH zh_CN zh-TW zh-Hans zh_Hant_HK zho zho_Hans chi cmn yue Chinese"),
        ("char", "ja ja_XX JP jpn_Jpan th th_TH tha Thai lo km khm_Khmr my my_MM mya bo dz"),
        ("13a", "de de_DE en-US ko vi ms_MY en_TH ug_CN zh-Latn ja_Latn tgt"),
    ],
)
def test_each_spelling_of_a_language_has_its_tokenizer(tokenizer, languages):
    found = {language: usual_tokenizer(language, []) for language in languages.split()}
    assert found == dict.fromkeys(languages.split(), tokenizer)


def test_the_script_decides_where_the_name_does_not():
    texts = [CHINESE, JAPANESE, THAI, GERMAN, f"{GERMAN} 北京", "오늘 날씨가 좋다"]
    found = [usual_tokenizer("tgt", [text]) for text in texts]
    assert found == ["zh", "char", "char", "13a", "13a", "13a"]


@pytest.mark.parametrize(("language", "text"), [("zh_CN", CHINESE), ("th", THAI)])
def test_unspaced_text_has_a_bleu_but_none_of_the_papers_kind(language, text, command, tmp_path):
    (tmp_path / "test.en").write_text("The weather is fine.\n")
    (tmp_path / f"test.{language}").write_text(text, encoding="utf-8")
    (tmp_path / "output").write_text(text, encoding="utf-8")
    arguments = ["eval", "translate-small", f"data.test={tmp_path / 'test'}", "--split", "test"]
    arguments += [f"data.target_lang={language}", "--hypotheses", tmp_path / "output"]
    scores = json.loads(command(*arguments, "--json").out)["splits"]["test"]
    assert scores["bleu"] == pytest.approx(100)
    assert scores["tokenised_compound_split_bleu"] is None
    table = command(*arguments).out
    assert "100.00" in table
    assert "paper" not in table


def test_chinese_is_scored_by_character():
    scores = task_of("data.target_lang=zh").score([CHINESE], [CHINESE[:-1] + "发"])
    assert scores["bleu"] == pytest.approx(100 * (9 / 10 * 8 / 9 * 7 / 8 * 6 / 7) ** 0.25)


@pytest.mark.parametrize("tokenizer", ["char", "intl", "none"])
def test_the_tokenizer_can_be_chosen(tokenizer):
    config = Config(data={"task": "translation"}, eval={"bleu_tokenizer": tokenizer})
    assert f"tok:{tokenizer}|" in make_task(config).score([GERMAN], [GERMAN])["signature"]


def test_a_tokenizer_without_its_package_is_refused_before_training(monkeypatch):
    monkeypatch.setattr("sut.tasks.bleu.BLEU", Mock(side_effect=RuntimeError("\nInstall MeCab.")))
    with pytest.raises(UserError, match=r"eval.bleu_tokenizer=ja-mecab .*\(Install MeCab"):
        task_of("eval.bleu_tokenizer=ja-mecab").prepare()


def test_decomposed_accents_score_as_composed_ones():
    task, decomposed = task_of(), unicodedata.normalize("NFD", GERMAN)
    expected = task.score([GERMAN], [GERMAN])
    assert task.score([decomposed], [GERMAN]) == task.score([GERMAN], [decomposed]) == expected


def test_several_references_and_the_bootstrap_agree_with_sacrebleu():
    task = make_task(load_config("translate-small"))
    outputs = ["the cat sat on the mat", "a dog ran in the big park", "it rains a lot here"]
    first = ["the cat is on the mat", "a dog ran in a park", "it rains a lot here"]
    second = ["the cat sat on the mat", "", "much rain"]
    expected = sacrebleu.corpus_bleu(outputs, [first, [second[0], None, second[2]]]).score
    assert task.score_against(outputs, [first, second])["bleu"] == pytest.approx(expected)
    assert expected > task.score(outputs, first)["bleu"]
    places = np.array([1, 1, 0])
    drawn = task.score([outputs[n] for n in places], [first[n] for n in places])["bleu"]
    assert task.resampler(outputs, [first])(places) == pytest.approx(drawn)


def test_the_paired_test_tells_a_difference_from_noise():
    noise = np.random.default_rng(0).normal(size=1000)
    assert paired_test(0, 0 * noise)["p_value"] == 1
    assert paired_test(1.96, noise + 1.96)["p_value"] == pytest.approx(0.05, abs=0.015)
    assert paired_test(5, noise + 5)["interval"] == pytest.approx([3.04, 6.96], abs=0.2)
