"""The examples that a reader can browse, packed small enough to travel inside the page."""

import base64
import codecs
import gzip
import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from jaxtyping import Float

from sut.inference.tracing import StackTrace, Trace
from sut.report.analysis import Example, Findings
from sut.report.model_description import rule_words
from sut.report.style import HEX_SHADES, router_title
from sut.report.summary import effects
from sut.system.printable import printable

MAX_BYTES = 3_000_000  # For the examples of all runs together.


def browser_data(findings: Sequence[Findings]) -> dict[str, Any]:
    """What the page's scripts read."""
    room = MAX_BYTES // len(findings)
    runs = [
        {
            **{key: run[key] for key in ("thresholds", "threshold", "steps")},
            **rule_words(run)._asdict(),
            "effects": list(map(printable, effects(run))),
            "labels": {printable(x): printable(y) for x, y in run["about"]["labels"].items()},
            "tokens": printable(run["about"]["tokens"]),
            "examples": _as_many_as_fit(examples, run["about"]["reads_only"], room),
        }
        for run, examples, _ in findings
    ]
    return {"runs": runs, "shades": HEX_SHADES}


def as_passage(tokens: Sequence[str]) -> list[str]:
    """The text that each token stands for. A character spelled in bytes goes with its last."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    texts = []
    for token in tokens:
        byte = re.fullmatch("<0x([0-9A-F]{2})>", token)
        text = decoder.decode(bytes.fromhex(byte[1])) if byte else token.replace("▁", " ")
        # A line break has a depth too, so it needs a mark to be shaded.
        texts.append(re.sub("[↵\n]", "↵\n", _laid_out(text)))
    return texts


def _as_many_as_fit(examples: Sequence[Example], is_text: bool, room: int) -> list[str]:
    """The user's own inputs always stay, as does the first example."""
    kept: list[str] = []
    for example in examples:
        packed = _pack(example, is_text)
        room -= len(packed)
        if room < 0 and kept and example.reference is not None:
            break
        kept.append(packed)
    return kept


def _pack(example: Example, is_text: bool) -> str:
    is_read = is_text and example.reference is not None  # And so has no answer.
    content = {
        "origin": printable(example.origin),
        "input": _laid_out(example.traces[0].input),
        "reference": None if is_text else example.reference and _laid_out(example.reference),
        "outcomes": [
            {
                "output": None if is_read else _laid_out(trace.output),
                "verdict": verdict
                and {"wrong": bool(verdict.wrong), "text": printable(verdict.text)},
                "stacks": [_stack(trace, name, is_text) for name in trace.stacks],
            }
            for trace, verdict in zip(example.traces, example.verdicts, strict=True)
        ],
    }
    text = json.dumps(content, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), 4, mtime=0)).decode()


def _stack(trace: Trace, name: str, is_text: bool) -> dict[str, Any]:
    stack, did = trace.stacks[name], "wrote" if len(trace.stacks) > 1 else "read"
    return {
        "title": "Encoder" if name == "encoder" else f"Decoder, by the token that it {did}",
        "routers": list(map(router_title, stack.experts)),
        "tokens": _tokens(stack),
        "passage": as_passage(stack.tokens) if is_text else None,
    }


def _tokens(stack: StackTrace) -> list[dict[str, Any]]:
    """Each token's live steps alone. `choices` is by router, step and slot: [expert, gate in %]."""
    choices = [
        np.stack([experts, np.rint(100 * stack.gates[router]).astype(int)], axis=-1)
        for router, experts in stack.experts.items()
    ]
    remaining = _to_three_figures(stack.remaining)
    return [
        {
            "text": _token_text(token),
            "remaining": remaining[:depth, place].tolist(),
            "choices": [router[:depth, place].tolist() for router in choices],
        }
        for place, (token, depth) in enumerate(zip(stack.tokens, stack.depths, strict=True))
    ]


def _to_three_figures(x: Float[np.ndarray, "steps length"]) -> Float[np.ndarray, "steps length"]:
    x = np.nan_to_num(x.astype(float))
    scale = 10 ** (2 - np.floor(np.log10(np.maximum(x, 1e-20))))
    return np.rint(x * scale) / scale


_token_text = lru_cache(maxsize=2**16)(printable)


def _laid_out(text: str) -> str:
    """Tabs and line breaks stay what they are."""
    return re.sub("[^\t\n]+", lambda part: printable(part[0]), text)
