"""BLEU and chrF, with a tokeniser that suits the language."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sacrebleu import BLEU, CHRF

from sut.data.examples import Indices
from sut.errors import UserError
from sut.tasks.scoring import References

_COMPOUND = re.compile(r"(\S)-(\S)")
# Languages written without spaces: ISO 639 codes, ISO 15924 scripts, names and common stand-ins.
_CHINESE = (
    "zh zho chi cmn yue wuu lzh zhs zht zhcn zhtw cn chs cht chinese mandarin cantonese hans hant"
)
_BY_CHARACTER = (
    "ja jpn jp japanese jpan th tha thai lo lao laoo km khm khmer khmr my mya bur burmese mymr "
    "shn bo bod tib tibetan tibt dz dzo dzongkha"
)
_UNSPACED = dict.fromkeys(_CHINESE.split(), "zh") | dict.fromkeys(_BY_CHARACTER.split(), "char")
# The first word in the Unicode names of their letters.
_SCRIPTS = ("HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
_SAMPLED_LETTERS = 10_000


def translation_scores(
    outputs: Sequence[str], references: References, language: str, tokenizer: str | None
) -> dict[str, Any]:
    usual, given = usual_tokenizer(language, references[0]), _without_blanks(references)
    bleu = make_bleu(tokenizer or usual)
    return {
        "bleu": bleu.corpus_score(outputs, given).score,
        "signature": str(bleu.get_signature()),
        "chrf": CHRF().corpus_score(outputs, given).score,
        # Moses finds words by their spaces.
        "tokenised_compound_split_bleu": (
            _paper_bleu(outputs, references, _subtags(language)[0]) if usual == "13a" else None
        ),
    }


def bleu_resampler(
    outputs: Sequence[str], references: References, language: str, tokenizer: str | None
) -> Callable[[Indices], float]:
    """BLEU is a function of counts that add up over sentences, so they are made only once."""
    bleu = make_bleu(tokenizer or usual_tokenizer(language, references[0]))
    by_sentence = zip(outputs, *_without_blanks(references), strict=True)
    scores = (bleu.corpus_score([output], [[x] for x in given]) for output, *given in by_sentence)
    counts = np.array([[*x.counts, *x.totals, x.sys_len, x.ref_len] for x in scores])

    def measure(places: Indices) -> float:
        total = counts[places].sum(0).tolist()
        return BLEU.compute_bleu(total[:4], total[4:8], total[8], total[9], "exp").score

    return measure


def _without_blanks(references: References) -> list[Any]:
    """None is sacreBLEU's mark for a sentence with fewer references than others."""
    return [references[0], *([x if x.strip() else None for x in more] for more in references[1:])]


def make_bleu(tokenizer: str | None) -> BLEU:
    try:
        return BLEU(tokenize=tokenizer)
    except (ImportError, KeyError, OSError, RuntimeError) as error:
        raise UserError(
            f"eval.bleu_tokenizer={tokenizer} cannot be loaded ({' '.join(str(error).split())}). "
            "Supply what it needs, or choose 13a, intl, zh, char or none."
        ) from error


def usual_tokenizer(language: str, references: Sequence[str]) -> str:
    """By the language's name or, since that may be only a suffix such as `tgt`, by its script."""
    name, *others = _subtags(language)
    scripts = [tag for tag in others if len(tag) == 4]  # A region, as in ms_MY, has fewer letters.
    for tag in (*scripts, name):
        if tag == "latn":
            return "13a"
        if tag in _UNSPACED:
            return _UNSPACED[tag]
    letters = [c for c in "".join(references)[:_SAMPLED_LETTERS] if c.isalpha()]
    counts = Counter(unicodedata.name(c, "").partition(" ")[0] for c in letters)
    han, unspaced = counts["CJK"], sum(counts[script] for script in _SCRIPTS)
    if 2 * (han + unspaced) <= len(letters):
        return "13a"
    return "zh" if han > 10 * unspaced else "char"  # Japanese has kana among its Han characters.


def _subtags(language: str) -> list[str]:
    return re.split("[-_]", language.lower())


def _paper_bleu(outputs: Sequence[str], references: References, language: str) -> float:
    """The form in which the paper scores: Moses tokens, with a hyphenated word counted as three."""
    from sacremoses import MosesTokenizer  # Slow to import.

    moses = MosesTokenizer(language)

    def split(lines: Sequence[str]) -> list[str]:
        tokenised = (moses.tokenize(line, return_str=True) for line in lines)
        return [_COMPOUND.sub(r"\1 ##AT##-##AT## \2", line) for line in tokenised]

    given = _without_blanks(list(map(split, references)))
    return BLEU(tokenize="none", force=True).corpus_score(split(outputs), given).score
