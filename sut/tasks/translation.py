"""Translation: parallel files or WMT'14, scored by BLEU and chrF."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sacrebleu import sentence_chrf

from sut.config import Config, DataConfig
from sut.data.corpus import ParallelFiles, Written, find_files
from sut.data.examples import Indices
from sut.errors import UserError
from sut.tasks import published
from sut.tasks.bleu import bleu_resampler, make_bleu, translation_scores
from sut.tasks.description import Description, Published, Verdict
from sut.tasks.scoring import References
from sut.tasks.text_task import FILE_KEYS, PAIR_KEYS, TextTask

MIN_CHRF = 50  # Few translations equal their reference, so an error is one that scores less.


class TranslationTask(TextTask):
    PIECES = "bpe"
    metric = "bleu"
    data_keys = (*FILE_KEYS, "source_lang", "target_lang", "dataset", *PAIR_KEYS)

    @classmethod
    def data_files(cls, data: DataConfig) -> Iterator[str]:
        prefixes = filter(None, [*(data.train or "").split(","), data.valid, data.test])
        return (f"{x}.{side}" for x in prefixes for side in (data.source_lang, data.target_lang))

    def __init__(self, config: Config, stored: Path | None) -> None:
        super().__init__(config, stored)
        self._bleu_tokenizer = config.eval.bleu_tokenizer

    @property
    def metrics(self) -> dict[str, int]:
        return {"bleu": 1, "chrf": 1, "tokenised_compound_split_bleu": 1}

    @property
    def has_test_data(self) -> bool:
        return bool(self.config.test or self._dataset)

    @property
    def _dataset(self) -> str | None:
        return None if self.config.train else self.config.dataset

    def read(self, split: str) -> Written:
        languages = source, target = self.config.source_lang, self.config.target_lang
        if prefixes := getattr(self.config, split):
            sides = (find_files(split, prefixes, f".{language}") for language in languages)
            return ParallelFiles(list(zip(*sides, strict=True)))
        if not self._dataset:
            raise UserError(
                f"data.{split} is not set. Set it to PREFIX, for the files PREFIX.{source} and "
                f"PREFIX.{target}{', or set data.valid_fraction' if split == 'valid' else ''}."
            )
        if set(languages) != {"de", "en"}:
            raise UserError(
                f"{self._dataset} has no {source} to {target}. Set data.source_lang and "
                "data.target_lang to en and de, or give files of your own as data.train."
            )
        return self._from_tensorflow_datasets(self._dataset, split, languages)

    def prepare(self) -> dict[str, Any]:
        make_bleu(self._bleu_tokenizer)  # Fails now if its package is missing.
        return super().prepare()

    def score(self, outputs: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
        return self.score_against(outputs, [references])

    def score_against(self, outputs: Sequence[str], references: References) -> dict[str, Any]:
        return translation_scores(*self._for_scoring(outputs, references))

    def resampler(
        self, outputs: Sequence[str], references: References
    ) -> Callable[[Indices], float]:
        return bleu_resampler(*self._for_scoring(outputs, references))

    def _for_scoring(self, outputs: Sequence[str], references: References) -> tuple[Any, ...]:
        outputs, *sets = ([self.normalised(x) for x in lines] for lines in (outputs, *references))
        return outputs, sets, self.config.target_lang, self._bleu_tokenizer

    def describe(self) -> Description:
        return replace(
            super().describe(),
            title="Translation",
            summary=f"Translate a sentence from {self.config.source_lang} to "
            f"{self.config.target_lang}. BLEU and chrF run from 0 to 100, and count the runs of "
            "words or characters that the output shares with a reference translation.",
            scores={
                "bleu": "sacreBLEU",
                "chrf": "chrF",
                "tokenised_compound_split_bleu": "tokenised BLEU",
                "signature": "sacreBLEU signature",
            },
            error=f"chrF under {MIN_CHRF}",
        )

    def judge(self, output: str, reference: str) -> Verdict:
        chrf = sentence_chrf(self.normalised(output), [self.normalised(reference)]).score
        return Verdict(chrf < MIN_CHRF, f"chrF {chrf:.0f}")

    def published(self, split: str) -> Published | None:
        is_wmt = self._dataset and not self.config.test and self.config.source_lang == "en"
        return published.WMT14 if is_wmt and split == "test" else None
