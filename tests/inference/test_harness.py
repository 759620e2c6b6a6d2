"""`sut lm-eval`, against what the harness's `hf` back end gave for the tiny models."""

import gzip
import json
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import sut
from sut.cli import main
from tests.conversion.support import (
    GENERATIONS,
    PROMPTS,
    TEXT,
    TINY_MODELS,
    exported,
    likelihoods_of,
    opened,
    requests,
    seeded_model,
    stored_outputs,
)

TASKS = Path(__file__).parents[2] / "examples" / "lm_eval_tasks"
needs_harness = pytest.mark.skipif(not find_spec("lm_eval"), reason="needs the lm-eval extra")


@pytest.fixture
def own_data(tmp_path, monkeypatch):
    """The example tasks' files, in the current folder."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    choices = [{"query": x, "choices": ["at six", "the sky"], "gold": 0} for x in PROMPTS]
    words = [{"context": x, "continuation": "town"} for x in PROMPTS]
    for name, rows in {"piqa": choices, "arc_easy": choices, "lambada_openai": words}.items():
        lines = "".join(f"{json.dumps(row)}\n" for row in rows)
        Path(f"{name}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))


@pytest.fixture(scope="module")
def back_ends(tmp_path_factory):
    """Only the Llama has a start token, and only the Mistral a window."""
    from sut.inference.harness import HarnessModel

    found = {}
    for kind in ("llama", "mistral"):
        folder = tmp_path_factory.mktemp(kind)
        assert main(["import", str(TINY_MODELS / kind), "--out", str(folder)]) == 0
        found[kind] = HarnessModel(opened(folder, {"eval.batch_tokens": 256}))
    return found


@needs_harness
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layers"), [("llama", 4), ("mistral", 2)])
def test_likelihoods_are_those_of_hf(back_ends, kind, layers):
    found, expected = likelihoods_of(back_ends[kind]), stored_outputs(kind)
    np.testing.assert_allclose(found["likelihood"], expected["likelihood"], atol=1e-4)
    np.testing.assert_allclose(found["rolling"], expected["rolling"], atol=1e-3)
    assert back_ends[kind].mean_depth == layers


@needs_harness
@pytest.mark.slow
def test_long_merged_and_greedy_continuations(back_ends):
    back_end, expected = back_ends["mistral"], stored_outputs("mistral")
    greedy = expected["greedy"][0][:6]
    pairs = [("The ferr", "y"), ("The", ""), *[("", TEXT)] * 5]
    merged, empty, *long = back_end.loglikelihood(requests(pairs))
    assert merged[0] < 0 == empty[0]  # "ferry" is one token, which leaves "y" none of its own.
    # Each outgrows the context, and together they take several chunks of logits.
    np.testing.assert_allclose(long, [(expected["rolling"][0], False)] * 5, atol=1e-3)
    ids = [back_end.tok_encode(text) for text in (PROMPTS[0], greedy)]
    assert back_end._loglikelihood_tokens([((PROMPTS[0], greedy), *ids)])[0][1]


@needs_harness
@pytest.mark.slow
def test_generations_are_those_of_hf(back_ends):
    back_end = back_ends["mistral"]
    assert back_end.generate_until(requests(GENERATIONS)) == stored_outputs("mistral")["generated"]
    with pytest.raises(sut.UserError, match="repetition_penalty"):
        back_end.generate_until(requests([("The", {"repetition_penalty": 2})]))


@needs_harness
@pytest.mark.slow
def test_the_example_tasks_give_scores_and_a_depth(own_data, command, tmp_path):
    model = seeded_model({"model": {"halting": True, "steps": 4}, "eval.batch_tokens": 256})
    run, names = exported(model, tmp_path / "run"), "piqa_local,arc_easy_local,lambada_local"
    options = ("--include-path", TASKS, "--limit", 2)
    found = json.loads(command("lm-eval", run, "--tasks", names, *options, "--json").out)
    assert set(found["results"]) == set(names.split(","))
    assert found["n-samples"]["piqa_local"] == {"original": 3, "effective": 2}
    perplexity = np.exp(-np.mean(model.score(PROMPTS[:2], [" town"] * 2)))
    assert found["results"]["lambada_local"]["perplexity,none"] == pytest.approx(perplexity, 1e-4)

    table = command("lm-eval", run, "model.threshold=0.3", "--tasks", "piqa_local", *options).out
    assert "acc_norm" in table
    assert 1 <= float(table.rpartition("mean depth: ")[2]) < found["mean_depth"] - 0.5


@needs_harness
@pytest.mark.slow
def test_mistakes(own_data, refused, tmp_path):
    run, task = exported(seeded_model({}), tmp_path / "run"), ("--tasks", "piqa_local")
    assert "data.task=logic" in refused(
        "lm-eval", "logic-pretrained", *task, "--include-path", TASKS
    )
    assert "'tasks' is no folder" in refused("lm-eval", run, *task, "--include-path", "tasks")
    Path("piqa.jsonl.gz").unlink()
    assert "piqa.jsonl.gz" in refused("lm-eval", run, *task, "--include-path", TASKS)


def test_without_the_harness_its_extra_is_named(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "`lm-eval` extra" in refused("lm-eval", "logic-pretrained", "--tasks", "piqa")
