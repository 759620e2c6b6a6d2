"""The commands of the tutorial and the guides, as written there, but with a smaller model."""

import io
import json
import os
import re
import shlex
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

import sut
from sut.cli import main
from tests.support import number_pairs, read_metrics, write_parallel

DOCS = Path(__file__).parents[2] / "docs"
SMALL = shlex.split(
    "model.width=32 model.steps=1 model.kernels=reference model.dropout=0 train.buckets=1 "
    "model.attention.experts=1 model.attention.top_k=1 model.attention.head_dim=8 "
    "model.feed_forward.experts=1 model.feed_forward.top_k=1 model.feed_forward.hidden=32 "
    "optimizer.name=adam optimizer.warmup=5 train.batch_tokens=256 eval.batch_tokens=512 "
    "data.tokenizer=word data.cache=cache"
)
pytestmark = pytest.mark.slow


def sections(page, *headings):
    """The text under these headings, or the whole page."""
    parts = (DOCS / page).read_text(encoding="utf-8").split("\n## ")
    return "\n".join(x for x in parts if not headings or x.partition("\n")[0] in headings)


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def follow(text, **more):
    """Yields each command's stdout and stderr. `more` has words to add, by command."""
    for line in "".join(blocks(text, "sh")).replace("\\\n", "").splitlines():
        echo, _, command = line.rpartition(" | ")
        stdin = "".join(shlex.split(echo)[1:]).encode().decode("unicode_escape").encode()
        words = shlex.split(command)[1:]
        if words[0] == "train":
            words[2:2] = SMALL
        words += more.get(words[0], "").split()
        out, err = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
        typed = mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with typed, redirect_stdout(out), redirect_stderr(err):
            assert main(words) == 0, err.getvalue()
        yield out.buffer.getvalue().decode(), err.getvalue()


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path):
    with chdir(tmp_path):
        yield


def test_tutorial(capsys):
    tutorial = sections("tutorial.md")
    trained, predicted, swept, scored, _, _ = follow(
        tutorial,
        train="model.steps=2 train.updates=10 data.generated_pairs=2000 data.generated_tests=2 "
        "data.tokenizer=null data.cache=null",
        sweep="--thresholds 0.5 --limit 4",
        eval="--limit 4",
        report="--thresholds 0.5 --limit 4",
    )
    assert re.search(r"test7 .*%", trained[0])
    answer, tokens, depths = predicted[0].strip().splitlines()
    assert tokens.split()[1:] == ["<start>", "and", "a", "b", "<sep>", "a"]
    assert set(depths.split()[1:]) <= {"1", "2"}
    assert "test7" in swept[0]
    assert re.search(r"valid +4 .*%", scored[0])
    assert "logic-quick" in Path("report.html").read_text(encoding="utf-8")

    exec(blocks(tutorial, "python")[0], names := {})
    assert names["model"].config.model.threshold == 0.5
    assert capsys.readouterr().out == f"{[answer]}\n"


def test_tables():
    verbs, times = ("jump", "run", "walk"), {"once": 1, "twice": 2, "thrice": 3}
    rows = [f"{v} {t}\t{' '.join([v.upper()] * n)}\n" for v in verbs for t, n in times.items()]
    for split in ("train", "valid", "test"):
        Path(f"{split}.tsv").write_text("command\tactions\n" + "".join(rows * 3))
    reviews = [
        f"{n},{y},a {x} film {n}\n" for n in range(20) for x, y in (("fine", "+"), ("dull", "-"))
    ]
    Path("reviews.csv").write_text("id,label,text\n" + "".join(reviews))

    guide = sections("data.md", "Tables")
    trained, nbest, classified, classes = follow(guide, train="train.updates=150")
    assert re.search(r"test +27 +100\.0%", trained[0])
    assert "from column 'command' to 'actions'" in trained[1]
    listed = json.loads(nbest[0])["nbest"]
    assert listed[0]["output"] == "JUMP JUMP"
    assert len({x["output"] for x in listed}) == 3
    assert re.search(r"macro-F1[^%]*100\.0% +100\.0%", classified[0])
    found = json.loads(classes[0])
    assert list(found["probabilities"]) == [found["output"], "-"] == ["+", "-"]
    assert sum(found["probabilities"].values()) == pytest.approx(1, abs=1e-5)


def test_text(capsys):
    Path("book.txt").write_text("ROMEO:\nTo be, or not to be\n\n" * 100)
    guide = sections("data.md", "Language models")
    small = "data.tokenizer=char data.block_size=16 train.updates=200"
    trained, sampled, shown = follow(guide, train=small)
    bits = read_metrics(Path("runs/book"))[-1]["valid"]["bits_per_character"]
    assert bits < 1
    assert f"{bits:.3f}" in trained[0]
    assert "accuracy" not in trained[1]
    assert sampled[0] == "\nTo be, or not to be\n"
    assert "<s> T o ▁ b e ," in shown[0]
    assert not sampled[1] + shown[1]

    exec(blocks(guide, "python")[0], names := {})
    assert capsys.readouterr().out.startswith("ROMEO:\nTo be")
    hot = {"temperature": 5, "max_new_tokens": 20}
    generate = names["model"].generate
    together = generate(["To be", "ROMEO:\nTo be, o", "To be", ""], **hot)
    assert [len(text) for text in together] == [20] * 4
    assert together[0] != together[2]
    assert generate(["RO", "ROMEO:\nTo be, o", "To be"], **hot)[1:] == [together[1], together[0]]
    assert generate(["To be", "RO"], **hot, seed=1)[0] != together[0]


def test_training(refused):
    for name, seed in (("corpus", 0), ("domain", 1)):
        Path(name).mkdir()
        write_parallel(f"{name}/train", number_pairs(200, seed))
        write_parallel(f"{name}/val", number_pairs(20, seed + 2))
    Path("domain/val.other.de").write_text("eins zwei\n" + "\n" * 19)
    guide = sections("training.md", "Early stopping", "Fine-tuning", "Comparing runs")
    often = "train.validate_every=20 decode.beam=1 optimizer.learning_rate=1e-2"
    first, tuned, compared = follow(guide, train=often)

    records = read_metrics(Path("runs/first"))
    assert records[-1]["epoch"] == 20 or "stopped early" in first[1]
    best = max(records, key=lambda record: (record["valid"]["bleu"], -record["valid"]["loss"]))
    assert sut.load("runs/first").updates == [best["update"]]
    assert re.search(rf"valid +20 +{best['valid']['bleu']:.2f}", first[0])
    assert "validation: loss" in first[1]

    assert re.search(r"loaded all [\d,]+ parameters and vocabulary\.json", tuned[1])
    assert read_metrics(Path("runs/tuned"))[0]["valid"]["loss"] < records[0]["valid"]["loss"] / 2
    assert all(words in compared[0] for words in ("95% interval", "train.init_from", "sacreBLEU"))
    wider = ("runs/tuned/config.yaml", "model.width=64", "--out", "runs/wider")
    assert "its model.width is 32, not 64" in refused("train", *wider)
    assert "different examples in valid" in refused("compare", "runs/first", "runs/tuned")


def test_studies():
    guide = sections("training.md", "Studies")
    Path("depth.yaml").write_text(blocks(guide, "yaml")[0])
    ((table, _),) = follow(guide, study="model.kernels=reference optimizer.name=adam")
    assert re.search(r"shallow .*\n\| deep", table)
    rows = json.loads(Path("results/depth.json").read_text())
    assert sorted(row["settings"]["model.steps"] for row in rows) == [1, 2]
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))
        assert sum(row["hardware"]["cores"] for row in rows) == max(cores, 2)
