"""Time sut beside its baselines. `docs/results.md` explains each benchmark."""

import argparse
import json
import sys
from collections.abc import Sequence
from functools import partial

from benchmarks import (
    attention,
    decode,
    engines,
    experts,
    generate,
    gpu,
    halting,
    models,
    real_batches,
    scaling,
    tokenising,
    training,
)
from benchmarks.output import plot_result, print_result
from benchmarks.timing import Timer
from benchmarks.workloads import Options
from sut import cli
from sut.allocator import keep_freed_memory
from sut.kernels import resolve_kernels
from sut.study.design import STUDIES
from sut.system.environment import environment
from sut.system.exit_status import run_command
from sut.system.files import local_path

BENCHMARKS = {
    "training": training.run,
    "real-batches": real_batches.run,
    "experts": experts.run,
    "halting": halting.run,
    "models": models.run,
    "decode": decode.run,
    "generate": generate.run,
    "engines": engines.run,
    "scaling": scaling.run,
    "attention": attention.run,
    "tokenising": tokenising.run,
    "gpu": gpu.run,
}


def main(argv: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else list(argv)
    if words[:1] == ["study"]:
        if status := cli.main(words, study_results=STUDIES):
            sys.exit(status)
        return
    if status := run_command("benchmarks", partial(_run, words)):
        sys.exit(status)


def _run(words: list[str]) -> None:
    parser = _build_parser()
    arguments = parser.parse_intermixed_args(words)
    overrides = [word for word in arguments.words if "=" in word]
    runs = [word for word in arguments.words if "=" not in word]
    if len(runs) > (arguments.name in ("halting", "generate", "real-batches")):
        parser.error(
            f"unexpected {runs[-1]!r}: only `halting`, `generate` and `real-batches` take a path"
        )
    if overrides and arguments.name == "experts":
        parser.error("`experts` times one fixed layer, and takes no KEY=VALUE")
    if arguments.repeats < 1 or (arguments.tokens is not None and arguments.tokens < 1):
        parser.error("--tokens and --repeats must be at least 1")
    plot = arguments.plot
    if plot and not (plot.suffix in (".png", ".pdf", ".svg") and plot.parent.is_dir()):
        parser.error("--plot takes a .png, .pdf or .svg file in a folder that exists")
    if arguments.out and arguments.name != "gpu":
        parser.error("only `gpu` takes --out")

    dtype = arguments.dtype or ("bfloat16" if arguments.name == "gpu" else "float32")
    options, timer = Options(dtype, arguments.tokens, overrides, *runs), Timer(arguments.repeats)
    if arguments.name == "gpu":
        options = options._replace(out=arguments.out or options.out)
        options.out.mkdir(parents=True, exist_ok=True)
    result = BENCHMARKS[arguments.name](options, timer)
    kernels = dict(word.split("=", 1) for word in overrides).get("model.kernels", "auto")
    result |= {"times": timer.times, "dtype": options.dtype, "kernels": resolve_kernels(kernels)}
    result |= environment()
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        print_result(result)
    if plot:
        plot_result(result, arguments.name, plot)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.epilog = "For grids of training runs, see: sut study --help"
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument(
        "words",
        nargs="*",
        metavar="RUN|KEY=VALUE",
        help="settings for each model, and the trained run or the checkout that some can take",
    )
    parser.add_argument("--json", action="store_true", help="print results as JSON")
    parser.add_argument("--plot", type=local_path, metavar="FILE", help="also draw the times")
    parser.add_argument("--tokens", type=int, help="in a batch, in place of the usual number")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), help="(default: float32, or bfloat16 for `gpu`)"
    )
    parser.add_argument(
        "--out", type=local_path, metavar="DIR", help="for `gpu` (default: gpu-benchmark)"
    )
    parser.add_argument("--repeats", type=int, default=9, help="the most rounds (default: 9)")
    return parser


if __name__ == "__main__":
    keep_freed_memory()
    main()
