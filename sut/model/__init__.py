"""The paper, one idea to a file. These are plain Flax NNX modules that need nothing else here."""

from sut.model.attention import Attention
from sut.model.block import Block
from sut.model.feed_forward import FeedForward
from sut.model.halting import HaltingHead, HaltingLoop, Looped, Step
from sut.model.memory import Memory
from sut.model.router import Router, Routing, Usage
from sut.model.stack import Choices, Stack, StackOutput
from sut.model.transformer import PADDING, ModelOutput, Symbols, Transformer

__all__ = [
    "PADDING",
    "Attention",
    "Block",
    "Choices",
    "FeedForward",
    "HaltingHead",
    "HaltingLoop",
    "Looped",
    "Memory",
    "ModelOutput",
    "Router",
    "Routing",
    "Stack",
    "StackOutput",
    "Step",
    "Symbols",
    "Transformer",
    "Usage",
]
