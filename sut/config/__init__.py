"""The settings: their schema, and reading presets, files and overrides. This needs no JAX."""

from sut.config.data import DataConfig
from sut.config.model import AttentionConfig, ExpertsConfig, FeedForwardConfig, ModelConfig
from sut.config.schema import Config, DecodeConfig, EvalConfig, MeshConfig
from sut.config.section import Section
from sut.config.training import LossConfig, OptimizerConfig, TrainConfig

__all__ = [
    "AttentionConfig",
    "Config",
    "DataConfig",
    "DecodeConfig",
    "EvalConfig",
    "ExpertsConfig",
    "FeedForwardConfig",
    "LossConfig",
    "MeshConfig",
    "ModelConfig",
    "OptimizerConfig",
    "Section",
    "TrainConfig",
]
