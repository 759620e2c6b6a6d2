"""The examples that a reader can browse, packed small enough to travel inside the page."""

import base64
import gzip
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import to_hex

from sut.inference.tracing import StackTrace
from sut.printable import printable
from sut.report.study import Example, Findings
from sut.report.style import SHADES, router_title

MOST_BYTES = 3_000_000  # For the examples of all runs together.


def browser_data(findings: Sequence[Findings]) -> dict[str, Any]:
    """What `report.js` reads."""
    runs = [
        {
            "thresholds": run["thresholds"],
            "threshold": run["threshold"],
            "steps": run["steps"],
            "examples": _as_many_as_fit(examples, MOST_BYTES // len(findings)),
        }
        for run, examples, _ in findings
    ]
    return {"runs": runs, "shades": [to_hex(SHADES(x)) for x in np.linspace(0, 1, 101)]}


def _as_many_as_fit(examples: Sequence[Example], room: int) -> list[str]:
    """The user's own inputs always stay, as does the first example."""
    kept: list[str] = []
    for example in examples:
        packed = _pack(example)
        room -= len(packed)
        if room < 0 and kept and example.reference is not None:
            break
        kept.append(packed)
    return kept


def _pack(example: Example) -> str:
    content = {
        "origin": example.origin,
        "input": "\t".join(map(printable, example.traces[0].input.split("\t"))),
        "reference": example.reference and printable(example.reference),
        "outcomes": [
            {
                "output": printable(trace.output),
                "verdict": verdict and verdict._asdict(),
                "stacks": {name: _tokens(stack) for name, stack in trace.stacks.items()},
                "routers": {
                    name: list(map(router_title, stack.experts))
                    for name, stack in trace.stacks.items()
                },
            }
            for trace, verdict in zip(example.traces, example.verdicts, strict=True)
        ],
    }
    text = json.dumps(content, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def _tokens(stack: StackTrace) -> list[dict[str, Any]]:
    """Each token's live steps alone. `choices` is by router, step and slot: [expert, gate in %]."""
    choices = [
        np.stack([experts, np.rint(100 * stack.gates[router]).astype(int)], axis=-1)
        for router, experts in stack.experts.items()
    ]
    return [
        {
            "text": printable(token),
            "mass": [float(f"{mass:.3g}") for mass in stack.remaining[:depth, place].tolist()],
            "choices": [router[:depth, place].tolist() for router in choices],
        }
        for place, (token, depth) in enumerate(zip(stack.tokens, stack.depths, strict=True))
    ]
