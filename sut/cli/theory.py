"""What each `sut theory` command does."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable
from io import BufferedIOBase
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
from scipy.sparse.csgraph import breadth_first_order

from sut.cli.tables import print_table
from sut.config import AttentionConfig
from sut.config.masks import MAX_MASK_TOKENS, MAX_MASKS, read_pattern
from sut.errors import LineError, UserError, quote
from sut.model.attention import connectivity
from sut.storage.inputs import Inputs
from sut.system.files import local_path, refuse_url
from sut.system.printable import printable
from sut.system.text import composed, read_lines, stream_lines
from sut.tasks.synthetic.automaton import a5, read_automaton
from sut.tasks.synthetic.connectivity import parse_question
from sut.tasks.synthetic.task import look_up, words
from sut.theory import patterns, reachability
from sut.theory.arpa import read_arpa
from sut.theory.layers import rounds_for
from sut.theory.mask_plots import masks_as_text, plot_masks
from sut.theory.ngram import THEOREMS, NGramTransformer
from sut.theory.ngram_model import NGramModel, estimate
from sut.theory.regular import Recogniser

_CONDITIONS = (
    "1. each token attends to itself",
    "2. each attends to the one before",
    "3. each hears from every other",
)
_VERDICTS = {True: "holds", False: "FAILS", None: "unknown"}
_MAX_SAMPLE = 100


def pattern(arguments: Namespace) -> None:
    refuse_url(arguments.pattern)
    if arguments.plot:
        Inputs([local_path(arguments.pattern)]).refuse_replacing(arguments.plot)
    try:
        name = read_pattern(arguments.pattern)
    except ValueError as error:
        raise UserError(f"{quote(arguments.pattern)} is no pattern. {error}.") from error
    config = AttentionConfig(
        heads=MAX_MASKS,
        pattern=name,
        pattern_width=min(arguments.width, MAX_MASK_TOKENS),
        pattern_seed=arguments.seed,
        combine=arguments.combine,
    )
    length = arguments.length or config.max_tokens or 16
    if length > (most := config.max_tokens or MAX_MASK_TOKENS):
        raise UserError(f"--length {length} is too long for this pattern. The most is {most}.")
    masks = connectivity.layer_masks(
        config, connectivity.draw_masks(config, length, arguments.causal)
    )
    if arguments.plot:
        plot_masks(masks, arguments.plot)
    found = patterns.check(masks, arguments.causal)
    if arguments.json:
        print(json.dumps({"length": length, **found}))
        return
    print(masks_as_text(masks))
    for name, condition in zip(_CONDITIONS, found["conditions"].values(), strict=True):
        print(f"{name:<35}{_VERDICTS[condition['holds']]}: {condition['witness']}")
    counts = " and ".join(f"{count:,}" for count in found["connections"])
    print(f"s = {found['s'] or 'none'}; {counts} connections, where dense has {length**2:,}")


def automaton(arguments: Namespace) -> None:
    name = arguments.automaton
    machine = a5() if name.upper() == "A5" else read_automaton(local_path(name))
    recognise = Recogniser(machine)

    def answer(line: str) -> dict[str, Any]:
        word = look_up(words(line), machine.alphabet)
        rounds = rounds_for(len(word)) if arguments.rounds is None else arguments.rounds
        states, accepted = recognise(word, rounds)
        simulated = machine.run(np.array([word], int))[0]
        return {
            "output": "accepted" if accepted[-1] else "rejected",
            "state": machine.states[states[-1]],
            "rounds": rounds,
            "agrees": bool((states[1:] == simulated).all()),
        }

    _answer_lines(answer, "direct simulation", arguments.json)


def graph(arguments: Namespace) -> None:
    def answer(line: str) -> dict[str, Any]:
        if not line.strip():
            return {}
        start, goal, edges = parse_question(line, reachability.MAX_NODES)
        nodes = 1 + max(start, goal, *map(max, edges))
        matrix = np.zeros((nodes, nodes), bool)
        matrix[tuple(np.array(edges, int).reshape(-1, 2).T)] = True
        rounds = rounds_for(nodes) if arguments.rounds is None else arguments.rounds
        (found,) = reachability.connected(matrix, [(start, goal)], rounds)
        agrees = found == (goal in breadth_first_order(matrix, start)[0])
        return {"output": "yes" if found else "no", "rounds": rounds, "agrees": bool(agrees)}

    _answer_lines(answer, "breadth-first search", arguments.json)


def _answer_lines(answer: Callable[[str], dict[str, Any]], check: str, as_json: bool) -> None:
    for first, lines in stream_lines(cast(BufferedIOBase, sys.stdin.buffer)):
        for number, line in enumerate(lines, start=first):
            try:
                found = answer(line)
            except UserError as error:
                raise LineError("", number, error) from error
            print(json.dumps(found) if as_json else _in_words(found, check), flush=True)


def _in_words(found: dict[str, Any], check: str) -> str:
    if not found:
        return ""
    state = f" in state {printable(found['state'])}" if "state" in found else ""
    verdict = "agrees" if found["agrees"] else "DISAGREES"
    rounds = f"{found['rounds']} round{'s' * (found['rounds'] != 1)}"
    return f"{found['output']}{state} after {rounds}; {check} {verdict}"


def ngram(arguments: Namespace) -> None:
    model, strings, report = _ngram_inputs(arguments)
    chosen = {name: THEOREMS[name] for name in arguments.theorem or THEOREMS}
    for name, kind in chosen.items():
        try:
            kind.check_length(max(map(len, strings)), model.order)
        except UserError as error:
            advice = "Give shorter lines with --test, or choose others with --theorem."
            raise UserError(f"theorem {name}: {error} {advice}") from error
    theorems = {name: _compare(kind(model), strings) for name, kind in chosen.items()}
    positions = sum(len(string) + 1 for string in strings)
    report |= {"n": model.order, "symbols": len(model.symbols), "positions": positions}
    if arguments.json:
        print(json.dumps(report | {"theorems": theorems}))
        return
    print(f"n = {model.order}, {len(model.symbols):,} symbols, compared at {positions:,} positions")
    if "rescaled_by" in report:
        print(f"The file's distributions were up to {report['rescaled_by']:.1e} from summing to 1.")
    rows = (
        [name, str(x["layers"]), str(x["heads"]), f"{x['largest_difference']:.1e}"]
        for name, x in theorems.items()
    )
    print_table(["theorem", "layers", "heads", "largest difference in probability"], rows)


def _compare(built: NGramTransformer, strings: list[list[int]]) -> dict[str, Any]:
    return {
        "layers": len(built.layers),
        "heads": len(built.layers[0].heads),
        "largest_difference": max(float(abs(built(x) - built.model(x)).max()) for x in strings),
    }


def _ngram_inputs(arguments: Namespace) -> tuple[NGramModel, list[list[int]], dict[str, Any]]:
    is_arpa = ".arpa" in (suffix.lower() for suffix in arguments.file.suffixes)

    def read(path: Path, most: int | None = None) -> dict[int, Any]:
        """By the number of its line, each string."""
        numbered = enumerate(map(composed, read_lines(path)), start=1)
        lines = dict(islice(((n, line) for n, line in numbered if line.strip()), most))
        if not lines:
            raise UserError(f"{path} has no text. Give a file with one string to a line.")
        if "\\data\\" in lines.values():
            raise UserError(f"{path} looks like an ARPA file. To read it as one, name it .arpa.")
        return {
            n: line.split() if is_arpa or arguments.words else line for n, line in lines.items()
        }

    report = {}
    if not is_arpa:
        model = estimate(list(read(arguments.file).values()), arguments.n or 3)
    elif arguments.n:
        raise UserError("an ARPA file has its own n. Leave out -n.")
    else:
        model, report["rescaled_by"] = read_arpa(arguments.file)
    if is_arpa and not arguments.test:
        rng = np.random.default_rng(0)
        return model, [model.sample(_MAX_SAMPLE, rng) for _ in range(arguments.lines)], report
    path, strings = arguments.test or arguments.file, []
    for number, string in read(path, arguments.lines).items():
        try:
            strings.append(model.encode(string))
        except UserError as error:
            raise LineError(str(path), number, error) from error
    return model, strings, report
