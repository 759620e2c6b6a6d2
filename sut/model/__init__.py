"""The model as plain Flax NNX modules, one idea to a file. Start at `transformer.py`."""

from sut.model.attention.key_values import KeyValues
from sut.model.attention.layer import Attention
from sut.model.block import Block
from sut.model.feed_forward import FeedForward
from sut.model.halting.head import HaltingHead
from sut.model.halting.loop import HaltingLoop, Looped, Step
from sut.model.outputs import Choices, ModelOutput, StackOutput
from sut.model.router import Router, Routing, Usage
from sut.model.stack import Stack
from sut.model.transformer import PADDING, Transformer, VocabSpec

__all__ = [
    "PADDING",
    "Attention",
    "Block",
    "Choices",
    "FeedForward",
    "HaltingHead",
    "HaltingLoop",
    "KeyValues",
    "Looped",
    "ModelOutput",
    "Router",
    "Routing",
    "Stack",
    "StackOutput",
    "Step",
    "Transformer",
    "Usage",
    "VocabSpec",
]
