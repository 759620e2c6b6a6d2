"""The whole config. Each key has its default, its limits, and whether it may change after training.

After changing a key, run `python docs/configuration.py` to write `docs/configuration.md` again.
"""

from collections.abc import Iterable
from typing import Literal, Self

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from sut.config.data import DataConfig
from sut.config.limits import (
    MAX_INT32,
    MAX_NEW_TOKENS,
    MAX_STOP_BYTES,
    Seed,
)
from sut.config.model import ModelConfig
from sut.config.section import (
    Condition,
    Section,
    option,
)
from sut.config.training import LossConfig, OptimizerConfig, TrainConfig

BleuTokenizer = Literal[
    "13a",
    "intl",
    "zh",
    "char",
    "none",
    "ja-mecab",
    "ko-mecab",
    "spm",
    "flores101",
    "flores200",
    "spBLEU-1K",
]


class DecodeConfig(Section):
    beam: PositiveInt = option(4, "1 is greedy.", le=256)
    length_penalty: NonNegativeFloat = option(
        1.0, "Ranks by `log p / length ** length_penalty`.", le=5
    )
    length_ratio: NonNegativeFloat = option(2.0, "Maximum output tokens per input token.", le=2**13)
    length_extra: PositiveInt = option(10, "Added to that maximum.", le=2**20)
    max_new_tokens: NonNegativeInt | None = option(None, "Replaces those two.", le=MAX_NEW_TOKENS)
    nbest: PositiveInt | None = option(None, "Answers listed by `predict --json`.")
    temperature: NonNegativeFloat = option(0.0, "Above 0, sampling replaces beam search.")
    top_k: PositiveInt | None = option(None, "Sample among this many tokens.")
    top_p: PositiveFloat = option(1.0, "Nucleus sampling, after `top_k`.", le=1)
    seed: Seed = option(0, "For sampling.")
    stop: tuple[str, ...] = option((), 'Strings that end an answer, such as `["\\n"]`.')

    @property
    def hypotheses(self) -> int:
        """The number of hypotheses that are decoded at once for each input."""
        return 1 if self.temperature else max(self.beam, self.nbest or 1)

    @model_validator(mode="after")
    def _stops_fit(self) -> Self:
        if not all(self.stop) or len("".join(self.stop).encode()) > MAX_STOP_BYTES:
            raise ValueError(
                f"stop needs strings that are not empty, with at most {MAX_STOP_BYTES} bytes in all"
            )
        return self

    @model_validator(mode="after")
    def _searches_or_samples(self) -> Self:
        if (self.nbest or 1) > (1 if self.temperature else 256):
            raise ValueError(
                f"nbest={self.nbest} needs beam search, with a beam of at most 256. Lower it, "
                "or set decode.temperature=0"
            )
        return self


class EvalConfig(Section):
    batch_tokens: PositiveInt = option(4096, "Per device, counting each beam.", le=MAX_INT32)
    checkpoint: Literal["best", "latest"] = option("best", eval=Condition.NOT_EXPORTED)
    average: PositiveInt = option(1, "Best checkpoints to average.", eval=Condition.NOT_EXPORTED)
    bleu_tokenizer: BleuTokenizer | None = option(None, "Unset, the target language decides.")


class MeshConfig(Section):
    data: PositiveInt | None = option(None, "Devices that split only the batch. Unset, the rest.")
    fsdp: PositiveInt = option(1, "Devices that also split each matrix.")
    expert: PositiveInt = option(1, "Devices that also split the experts.")


class Config(Section):
    data: DataConfig = option(DataConfig(), eval=True, fine_tune=True)
    model: ModelConfig = option(ModelConfig())
    loss: LossConfig = option(LossConfig(), resume=True, fine_tune=True)
    optimizer: OptimizerConfig = option(OptimizerConfig(), resume=True, fine_tune=True)
    train: TrainConfig = option(TrainConfig(), resume=True, fine_tune=True)
    decode: DecodeConfig = option(DecodeConfig(), resume=True, eval=True, fine_tune=True)
    eval: EvalConfig = option(EvalConfig(), resume=True, eval=True, fine_tune=True)
    mesh: MeshConfig = option(MeshConfig(), resume=True, eval=True, fine_tune=True)

    def chosen_by_user(self, keys: Iterable[str]) -> Self:
        """An equal config, whose `data.model_fields_set` leaves out what only a preset set."""
        chosen = {key.removeprefix("data.") for key in keys if key.startswith("data.")}
        data = DataConfig.model_construct(chosen, **dict(self.data))
        return self.model_copy(update={"data": data})

    @model_validator(mode="after")
    def _enough_checkpoints(self) -> Self:
        if self.eval.average > self.train.keep_best:
            raise ValueError(
                f"eval.average={self.eval.average} is more than the {self.train.keep_best} best "
                "checkpoints that train.keep_best keeps. Lower it"
            )
        return self
