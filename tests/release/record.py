"""Records what a release stores and documents. It was last run with the code of commit 93aace8:

    cd CHECKOUT_OF_THE_RELEASE && PYTHONPATH=. python PATH/TO/record.py

That made `table/`, `text/` and `documented.json`. Commit 4830d77 made `logic/` and `translation/`
in the same way. Never record a folder again with later code, since the tests hold that code to it.
"""

import argparse
import contextlib
import io
import itertools
import json
import re
import shutil
import signal
import tempfile
from pathlib import Path
from typing import Literal, get_args, get_origin
from unittest import mock

import sut
from benchmarks.__main__ import _build_parser as benchmarks_parser
from sut.cli import main
from sut.cli.arguments import build_parser
from sut.config import Config, Section
from sut.config.files import preset_names
from sut.training.metrics import Window
from tests.support import number_pairs, read_metrics

HERE = Path(__file__).parent
SMALL = """
    model.width=8 model.steps=2 model.prelude=1 model.coda=1 model.dropout=0
    model.attention.heads=2 model.attention.head_dim=4 model.attention.window=2
    model.feed_forward.experts=2 model.feed_forward.top_k=1 model.feed_forward.hidden=8
    optimizer.schedule=constant optimizer.warmup=4 optimizer.learning_rate=0.02
    train.batch_tokens=128 train.buckets=1 train.log_every=8 model.norm_type=rms
    model.feed_forward.router=linear train.trackers=[] eval.batch_tokens=128
""".split()  # noqa: SIM905
PAIRS = {
    "table": [("one two", "eins"), ("five three one five", "fünf"), ("two 七", "drei")],
    "text": [("one tw", "o "), ("five thr", "ee")],
}


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main([*map(str, words), "--json"]) == 0
    return json.loads(out.getvalue())


def interrupted_at(update):
    """Ctrl-C between two logged updates leaves a checkpoint with metrics not yet logged."""
    add, numbers = Window.add, itertools.count(1)

    def add_and_interrupt(*arguments):
        add(*arguments)
        if next(numbers) == update:
            signal.raise_signal(signal.SIGINT)

    return mock.patch.object(Window, "add", add_and_interrupt)


def record_run(folder, config, *settings):
    run, export, name = folder / "run", folder / "export", folder.name
    settings = [*SMALL, *settings, f"data.cache={folder / 'prepared'}"]
    prepared = command("prepare", config, *settings)
    with contextlib.suppress(KeyboardInterrupt), interrupted_at(27):
        sut.train(config, settings, out=run)
    command("export", run, "--out", export)
    model, (sources, targets) = sut.load(run), zip(*PAIRS[name], strict=True)
    longer = shutil.copytree(run, folder.with_name(f"{name}-longer"))
    sut.train(run / "config.yaml", ["train.updates=31"], out=longer)
    shutil.copytree(folder, HERE / name, ignore=shutil.ignore_patterns("*.lock"))
    for file in [*(HERE / name).glob("*/config.yaml"), *(HERE / name).rglob("commit_success.txt")]:
        file.write_text(file.read_text().replace(str(folder), "/data"))
    prepared.pop("tables", None)  # It names files by their paths.
    return {
        "pairs": PAIRS[name],
        "predictions": [prediction._asdict() for prediction in model.explain(sources)],
        "log_probabilities": model.score(sources, targets),
        "updates": model.updates,
        "valid": model.evaluate(["valid"])["valid"].scores,
        "prepared": prepared | {"folder": Path(prepared["folder"]).name},
        "resumed": read_metrics(longer)[-1],
    }


def record_runs(scratch):
    table, text = scratch / "table/train.csv", scratch / "text/train.txt"
    pairs = number_pairs(120, seed=0)
    contents = {
        table: "text,label\n" + "".join(f"{en},{de.split()[0]}\n" for en, de in pairs),
        text: "".join(f"{en}\n" for en, _ in pairs),
    }
    for path, content in contents.items():
        path.parent.mkdir()
        path.write_text(content, encoding="utf-8")
    by_word = [f"data.train={table}", "data.tokenizer=word", "optimizer.name=muon"]
    blocks = [f"data.train={text}", "data.block_size=16", "optimizer.name=adam"]
    greedy = ["decode.temperature=0", "decode.beam=1", "decode.max_new_tokens=4"]
    return {
        "table": record_run(table.parent, "classify-small", *by_word),
        "text": record_run(text.parent, "text-small", *blocks, *greedy, "train.updates=24"),
    }


def choices(section, prefix=""):
    """Returns the values of each config key that takes one of a few."""
    found = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            found |= choices(field.annotation, f"{prefix}{name}.")
        for kind in (field.annotation, *get_args(field.annotation)):
            if get_origin(kind) is Literal:
                found[prefix + name] = list(get_args(kind))
    return found


def flags(parser):
    """Returns the flags of each command."""
    found = {parser.prog: [flag for action in parser._actions for flag in action.option_strings]}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                found |= flags(subparser)
    return found


def record_docs():
    paths = [Path("README.md"), *sorted(Path().glob("docs/*.md"))]
    pages = {path.as_posix(): path.read_text() for path in paths}
    text = "".join(pages.values())
    shell = re.sub(r"\\\n *", "", "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)))
    keys = re.findall(r"^\| `([\w.-]+)` \| `(.+?)` \|", pages["docs/configuration.md"], re.M)
    commands = flags(build_parser()) | flags(benchmarks_parser())
    return {
        "defaults": dict(keys),
        "choices": {
            key: [x for x in xs if f"`{x}`" in text] for key, xs in choices(Config).items()
        },
        "parts": {kind: list(names) for kind, names in sut.config.registry.BUILT_IN.items()},
        "presets": preset_names(),
        "flags": {name: [x for x in xs if x in text] for name, xs in commands.items()},
        "command_lines": [x.strip() for x in re.findall(r"(?<![\w/-])sut ([^#|>\n]*)", shell)],
        "programs": {
            name: "".join(blocks).splitlines()
            for name, page in pages.items()
            if (blocks := re.findall(r"```python\n(.*?)```", page, re.DOTALL))
        },
    }


def write(name, recorded):
    """Writes JSON with one entry to a line."""

    def lines(value, depth):
        if not (depth and isinstance(value, dict)):
            return json.dumps(value)
        entries = (f"{json.dumps(key)}: {lines(x, depth - 1)}" for key, x in value.items())
        return "{\n" + ",\n".join(entries) + "\n}"

    (HERE / name).write_text(lines(recorded, 2) + "\n")


if __name__ == "__main__":
    write("documented.json", record_docs())
    with tempfile.TemporaryDirectory() as scratch:
        earlier = json.loads((HERE / "results.json").read_text())
        write("results.json", earlier | record_runs(Path(scratch).resolve()))
