"""Generating as `predict` does, from token ids, with answers of a fixed length."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool

from benchmarks.workloads import Workload
from sut.config import DecodeConfig
from sut.config.files import load_config
from sut.inference.answers import Answers
from sut.inference.generator import Generator, Request
from sut.inference.sampling import Seeds
from sut.model import Transformer
from sut.model.cost import count_macs
from sut.model.weights import abstract_model, weights_of
from sut.parallel import Partitioner
from sut.tasks.codec import Codec


class _Endless(Codec):
    """Its answers never end by themselves, so every case writes as many tokens."""

    def __init__(self, model: Transformer) -> None:
        self.symbols = model.symbols

    def answer_tokens(self) -> Bool[np.ndarray, " symbols"]:
        return np.arange(self.symbols.size) != self.symbols.end


class Generation(NamedTuple):
    generator: Generator
    request: Request
    prompts: Sequence[list[int]]

    @classmethod
    def of(cls, model: Transformer, decode: DecodeConfig, prompts: Sequence[list[int]]) -> Self:
        """All the prompts get a slot at once."""
        config = load_config("wmt14-base").model_copy(update={"model": model.config})
        length = max(*map(len, prompts), (decode.max_new_tokens or 0) // 4, 16)
        tokens = len(prompts) * decode.hypotheses * length
        shapes, threshold = abstract_model(model.config, model.symbols), model.config.threshold
        request = Request(shapes, weights_of(model), decode, threshold, Seeds(0))
        return cls(Generator(_Endless(model), Partitioner(config), tokens), request, prompts)

    def at(self, threshold: float) -> Self:
        return self._replace(request=self.request._replace(threshold=threshold))

    def with_weights_of(self, workload: Workload) -> Self:
        return self._replace(request=self.request._replace(weights=weights_of(workload.model)))

    def run(self) -> Answers:
        (answers,) = self.generator.answer(self.request._replace(seeds=Seeds(0)), self.prompts)
        return answers

    def macs(self, answers: Answers) -> int:
        return count_macs(self.request.model.config, self.request.model.symbols, answers.searched)


def half_halted(workload: Workload, generation: Generation) -> Workload:
    return workload.biased_to_half(lambda x: generation.with_weights_of(x).run().searched)
