"""Tokenising a corpus to disk, beside `tokenizers` alone on the same text."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers

from benchmarks.timing import Timer
from benchmarks.workloads import Options
from sut.config import DataConfig
from sut.config.files import load_config
from sut.data.cache import cache_root
from sut.data.pretrained_vocabulary import PretrainedVocabulary
from sut.data.text_preparation import TextPreparation, write_tokens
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
    encode, pieces = _fastest_call(vocabulary.model), list(text)
    preparing = partial(_in_an_empty_cache, config.data)

    def from_files(data: DataConfig) -> object:
        return TextPreparation(text, data).tokens(vocabulary)

    def from_memory(data: DataConfig) -> None:
        write_tokens(cache_root(data) / "ids", pieces, vocabulary)

    cases: dict[str, Callable[[], object]] = {
        "tokenizers": partial(_in_batches, encode, pieces),
        "sut": partial(preparing, from_memory),
        "tokenizers_from_files": partial(_in_batches, encode, text),
        "sut_from_files": partial(preparing, from_files),
        "hashing_passages": partial(preparing, lambda data: TextPreparation(text, data).keys()),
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
    return {
        "ratios": {
            "speed": timer.ratio("tokenizers", "sut"),
            "speed_from_files": timer.ratio("tokenizers_from_files", "sut_from_files"),
            "speed_from_files_against_memory": timer.ratio("tokenizers", "sut_from_files"),
        },
        "shapes": {"bytes": sum(len(x.encode()) for x in pieces)},
        "tokenizers": tokenizers.__version__,
    }


def _fastest_call(model: bytes) -> Callable[[Sequence[str]], object]:
    spec = json.loads(model) | {"truncation": None, "padding": None}
    tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
    if hasattr(tokenizer, "compile"):
        return partial(tokenizer.compile().encode_batch, add_special_tokens=False)
    return partial(tokenizer.encode_batch_fast, add_special_tokens=False)


def _in_batches(encode: Callable[[Sequence[str]], object], pieces: Iterable[str]) -> None:
    """The ids are dropped, where sut writes them to disk."""
    texts = filter(None, pieces)
    while batch := list(islice(texts, BATCH)):
        encode(batch)


def _in_an_empty_cache(data: DataConfig, step: Callable[[DataConfig], object]) -> None:
    with TemporaryDirectory() as cache:
        step(data.model_copy(update={"cache": cache}))
