"""From a corpus's files to its tokens on disk, beside `tokenizers` alone on the same text."""

import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers

from benchmarks.timing import Timer
from benchmarks.workloads import Options
from sut.config import DataConfig
from sut.config.files import load_config
from sut.data.pretrained_vocabulary import PretrainedVocabulary
from sut.data.running_text import RunningText
from sut.data.text_preparation import TextPreparation
from sut.errors import UserError
from sut.tasks.running_text import RunningTextTask

BATCH = 1000  # Documents, as Hugging Face's `datasets` takes them.


def run(options: Options, timer: Timer) -> dict[str, Any]:
    config = load_config("text-small", options.overrides)
    task = RunningTextTask(config, None)
    vocabulary = task.vocabulary if config.data.train and config.data.vocabulary else None
    if not isinstance(vocabulary, PretrainedVocabulary):
        raise UserError("give a corpus and a tokenizer: data.train=PATH data.vocabulary=FILE.json.")
    text = task.read("train")
    encode, pieces = _fastest_call(vocabulary.model), list(filter(None, text))
    prepared = partial(_prepared, text, config.data)
    cases: dict[str, Callable[[], object]] = {
        "tokenizers": lambda: _in_batches(encode, pieces),
        "reading": lambda: sum(map(len, text)),
        "sut": partial(prepared, lambda preparation: preparation.tokens(vocabulary)),
        "hashing": partial(prepared, TextPreparation.keys),
    }
    cpu: dict[str, list[float]] = {name: [] for name in cases}

    def seconds(name: str) -> float:
        wall, used = time.perf_counter(), time.process_time()
        cases[name]()
        cpu[name].append(time.process_time() - used)
        return time.perf_counter() - wall

    timer.record(lambda: {name: seconds(name) for name in cases}, 60)
    for name, samples in cpu.items():
        timer.times[name]["cpu_seconds"] = sorted(samples)[len(samples) // 2]
    ours, theirs = (timer.times[name]["cpu_seconds"] for name in ("sut", "tokenizers"))
    return {
        "ratios": {"speed": timer.ratio("tokenizers", "sut"), "speed_by_cpu_time": theirs / ours},
        "shapes": {"bytes": sum(len(x.encode()) for x in pieces)},
        "tokenizers": tokenizers.__version__,
    }


def _fastest_call(model: bytes) -> Callable[[Sequence[str]], object]:
    spec = json.loads(model) | {"truncation": None, "padding": None}
    tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
    if hasattr(tokenizer, "compile"):
        return partial(tokenizer.compile().encode_batch, add_special_tokens=False)
    return partial(tokenizer.encode_batch_fast, add_special_tokens=False)


def _in_batches(encode: Callable[[Sequence[str]], object], texts: Sequence[str]) -> None:
    """The texts are in memory already, and the ids are dropped."""
    for start in range(0, len(texts), BATCH):
        encode(texts[start : start + BATCH])


def _prepared(
    text: RunningText, data: DataConfig, step: Callable[[TextPreparation], object]
) -> None:
    with TemporaryDirectory() as cache:
        step(TextPreparation(text, data.model_copy(update={"cache": cache})))
