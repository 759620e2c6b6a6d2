"""Where a trained model spends its computation: numbers, figures and a page."""

from sut.report.figures import show
from sut.report.plots import (
    plot_depth_by_difficulty,
    plot_depth_by_token_type,
    plot_depth_by_word,
    plot_expert_load,
    plot_halting_map,
    plot_live_share,
    plot_particular_tokens,
    plot_savings,
    plot_scores,
    plot_trade_off,
    plot_training,
)
from sut.report.report import Report
from sut.report.step_plots import plot_grid, plot_score_by_steps

__all__ = [
    "Report",
    "plot_depth_by_difficulty",
    "plot_depth_by_token_type",
    "plot_depth_by_word",
    "plot_expert_load",
    "plot_grid",
    "plot_halting_map",
    "plot_live_share",
    "plot_particular_tokens",
    "plot_savings",
    "plot_score_by_steps",
    "plot_scores",
    "plot_trade_off",
    "plot_training",
    "show",
]
