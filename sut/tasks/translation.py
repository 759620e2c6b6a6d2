"""Translation: parallel files or WMT'14, scored by BLEU and chrF."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from sacrebleu import BLEU, CHRF

from sut.config import DataConfig
from sut.data.parallel import Corpus, ParallelFiles, plain_or_gzipped
from sut.errors import UserError
from sut.tasks.text_task import TextTask

_COMPOUND = re.compile(r"(\S)-(\S)")
_UNSPACED = {"zh": "zh", "ja": "char"}  # The tokenisers for languages written without spaces.


class TranslationTask(TextTask):
    PIECES = "bpe"
    metric = "bleu"
    ranked_by: Literal["accuracy", "loss"] = "loss"

    def __init__(self, config: DataConfig, stored: Path | None) -> None:
        super().__init__(config, stored)
        self._dataset = None if config.train else config.dataset
        if not (config.test or self._dataset):
            self.test_splits = {}

    def corpus(self, split: str) -> Corpus:
        languages = source, target = self.config.source_lang, self.config.target_lang
        if prefixes := getattr(self.config, split):
            return ParallelFiles(
                [
                    (plain_or_gzipped(f"{prefix}.{source}"), plain_or_gzipped(f"{prefix}.{target}"))
                    for prefix in (prefixes.split(",") if split == "train" else [prefixes])
                ]
            )
        if not self._dataset:
            raise UserError(
                f"data.{split} is not set. Set it to PREFIX, for the files PREFIX.{source} and "
                f"PREFIX.{target}."
            )
        if set(languages) != {"de", "en"}:
            raise UserError(
                f"{self._dataset} has no {source} to {target}. Set data.source_lang and "
                "data.target_lang to en and de, or give files of your own as data.train."
            )
        return self._from_tensorflow_datasets(self._dataset, split, languages)

    def score(self, outputs: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
        bleu = BLEU(tokenize=_UNSPACED.get(self.config.target_lang, "13a"))
        split_outputs, split_references = (
            _tokenise_and_split_compounds(lines, self.config.target_lang)
            for lines in (outputs, references)
        )
        paper_bleu = BLEU(tokenize="none", force=True).corpus_score(
            split_outputs, [split_references]
        )
        return {
            "bleu": bleu.corpus_score(outputs, [references]).score,
            "signature": str(bleu.get_signature()),
            "chrf": CHRF().corpus_score(outputs, [references]).score,
            "tokenised_compound_split_bleu": paper_bleu.score,
        }


def _tokenise_and_split_compounds(lines: Sequence[str], language: str) -> list[str]:
    """The form in which the paper scores: Moses tokens, with a hyphenated word counted as three."""
    from sacremoses import MosesTokenizer  # Slow to import.

    moses = MosesTokenizer(language)
    tokenised = (moses.tokenize(line, return_str=True) for line in lines)
    return [_COMPOUND.sub(r"\1 ##AT##-##AT## \2", line) for line in tokenised]
