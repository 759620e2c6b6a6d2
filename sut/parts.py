"""All that a part of your own needs. `docs/extending.md` shows how to write one."""

from sut.config import Config, Section
from sut.config.registry import register
from sut.data.batching import Batch
from sut.data.examples import Examples, Sequences
from sut.errors import UserError
from sut.kernels import Live
from sut.model import PADDING, VocabSpec
from sut.model.activations import Activation
from sut.model.attention.layer import Attention, AttentionSublayer
from sut.model.attention.positions import PositionScheme
from sut.model.block import Block
from sut.model.depth import DepthSampler
from sut.model.experts import dense
from sut.model.extra_loss import BatchLoss, ExtraLoss, ForwardPass, Mean
from sut.model.feed_forward import FeedForward, FeedForwardSublayer
from sut.model.gates import Gate
from sut.model.halting.rules import Halting, HaltingRule, StickBreaking
from sut.model.norms import Norm
from sut.model.pairs import PairEncoder
from sut.model.parameters import linear, parameter
from sut.model.router import LinearRouter, Router, TopKRouter, Usage, pick
from sut.model.state import variable
from sut.model.step_inputs import Injection, StepEmbedding
from sut.tasks.description import Board, Description, Difficulty, Published, Verdict
from sut.tasks.interface import HeldOut, Task
from sut.tasks.words import WordTask
from sut.training.callbacks import Event
from sut.training.optimizer import Optimizer
from sut.training.trackers import Tracker, scalars

__all__ = [
    "PADDING",
    "Activation",
    "Attention",
    "AttentionSublayer",
    "Batch",
    "BatchLoss",
    "Block",
    "Board",
    "Config",
    "DepthSampler",
    "Description",
    "Difficulty",
    "Event",
    "Examples",
    "ExtraLoss",
    "FeedForward",
    "FeedForwardSublayer",
    "ForwardPass",
    "Gate",
    "Halting",
    "HaltingRule",
    "HeldOut",
    "Injection",
    "LinearRouter",
    "Live",
    "Mean",
    "Norm",
    "Optimizer",
    "PairEncoder",
    "PositionScheme",
    "Published",
    "Router",
    "Section",
    "Sequences",
    "StepEmbedding",
    "StickBreaking",
    "Task",
    "TopKRouter",
    "Tracker",
    "Usage",
    "UserError",
    "Verdict",
    "VocabSpec",
    "WordTask",
    "dense",
    "linear",
    "parameter",
    "pick",
    "register",
    "scalars",
    "variable",
]
