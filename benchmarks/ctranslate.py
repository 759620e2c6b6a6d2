"""A Transformer of our shape in CTranslate2, with random weights."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from importlib.util import find_spec
from itertools import product
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from sut.model import Transformer

PRECISIONS = ("float32", "int8")
# It reads these once in each process. Which is fastest depends on the CPU.
LIBRARIES = ({"CT2_USE_MKL": "0"}, {"CT2_USE_MKL": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"})


class _Job(NamedTuple):
    folder: str
    precision: str
    workers: int  # They split the batch, and share the cores.
    sources: list[list[int]]
    beam: int
    tokens: int


def cases(
    model: "Transformer", sources: list[list[int]], beam: int, tokens: int, stack: ExitStack
) -> dict[str, Callable[[], float]]:
    """For each precision, with the library and the threads that a trial finds fastest."""
    if not find_spec("ctranslate2"):
        return {}
    folder, config = stack.enter_context(TemporaryDirectory()), model.config
    context = multiprocessing.get_context("spawn")
    pools = [stack.enter_context(ProcessPoolExecutor(1, context, _use, (x,))) for x in LIBRARIES]
    shape = (config.steps, config.attention.heads, config.width, config.feed_forward.hidden)
    pools[0].submit(_write, folder, *shape, model.symbols.size).result()

    def seconds(pool: ProcessPoolExecutor, job: _Job) -> float:
        return pool.submit(_seconds, job).result()

    found = {}
    for precision in PRECISIONS:
        trials = [
            partial(seconds, pool, _Job(folder, precision, workers, sources, beam, tokens))
            for pool, workers in product(pools, {1, min(_cores(), len(sources))})
        ]
        found[f"ctranslate2_{precision}"] = min(trials, key=lambda trial: trial())
    return dict(found)


def _use(variables: dict[str, str]) -> None:
    os.environ.update(variables)


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def _seconds(job: _Job) -> float:
    translator, words = _translator(*job[:3]), [list(map(str, x)) for x in job.sources]
    options = {"min_decoding_length": job.tokens, "max_decoding_length": job.tokens}
    options |= {"beam_size": job.beam, "max_batch_size": -(-len(words) // job.workers)}
    start = time.perf_counter()
    results = translator.translate_batch(words, **options)
    seconds = time.perf_counter() - start
    assert {len(result.hypotheses[0]) for result in results} == {job.tokens}
    return seconds


@cache
def _translator(folder: str, precision: str, workers: int) -> Any:
    import ctranslate2

    threads = {"inter_threads": workers, "intra_threads": _cores() // workers}
    translator = ctranslate2.Translator(folder, compute_type=precision, **threads)
    translator.translate_batch([["3"]] * workers, max_batch_size=1, max_decoding_length=2)
    return translator


def _write(folder: str, layers: int, heads: int, width: int, hidden: int, words: int) -> None:
    from ctranslate2.specs import TransformerSpec

    rng, spec = np.random.default_rng(0), TransformerSpec.from_config(layers, heads, pre_norm=False)

    def matrix(outputs: int, inputs: int = width) -> np.ndarray:
        return rng.standard_normal((outputs, inputs), np.float32) * inputs**-0.5

    def fill(sublayer: Any, linears: list[Any], shapes: list[tuple[int, int]]) -> None:
        sublayer.layer_norm.gamma = np.ones(width, np.float32)
        sublayer.layer_norm.beta = np.zeros(width, np.float32)
        for linear, shape in zip(linears, shapes, strict=True):
            linear.weight = matrix(*shape)

    for layer in (*spec.encoder.layer, *spec.decoder.layer):
        fill(
            layer.self_attention, layer.self_attention.linear, [(3 * width, width), (width, width)]
        )
        fill(
            layer.ffn, [layer.ffn.linear_0, layer.ffn.linear_1], [(hidden, width), (width, hidden)]
        )
    for layer in spec.decoder.layer:
        fill(layer.attention, layer.attention.linear, [(n * width, width) for n in (1, 2, 1)])
    for layer in (spec.encoder.embeddings[0], spec.decoder.embeddings, spec.decoder.projection):
        layer.weight = matrix(words)
    vocabulary = ["<unk>", "<s>", "</s>", *map(str, range(3, words))]
    spec.register_source_vocabulary(vocabulary)
    spec.register_target_vocabulary(vocabulary)
    spec.validate()
    spec.save(folder)
