"""The comparison of tied and untied models is as fair as the docs say."""

import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks.tying import ARMS, COLUMNS, markdown, plot
from sut.config.files import load_config
from sut.study.design import STUDIES, read_design

each_study = pytest.mark.parametrize("study", [column.study for column in COLUMNS])


def rows(study, arm):
    return [row for row in json.loads((STUDIES / f"{study}.json").read_text()) if row["arm"] == arm]


def config(study, arm):
    design = read_design(STUDIES / f"{study}.yaml")
    return load_config(design.config, f"{design.settings} {design.arms[arm]}".split())


@each_study
def test_each_arm_has_the_best_rate_of_the_same_search_on_shorter_runs(study):
    search = read_design(STUDIES / f"{study}-rates.yaml")
    assert search.splits == ["valid"]
    for arm in ARMS:
        full, short = config(study, arm), config(f"{study}-rates", arm)
        assert (full.model, full.data) == (short.model, config(study, ARMS[0]).data)
        assert short.train.updates < full.train.updates
        tried = rows(f"{study}-rates", arm)
        scores = {float(x["level"]): x["splits"]["valid"][search.measures[0]] for x in tried}
        assert sorted(scores) == sorted(map(float, search.levels))
        assert scores[full.optimizer.learning_rate] == max(scores.values())


@each_study
def test_the_stored_runs_have_the_compute_and_sizes_that_their_arms_claim(study):
    def means(measure):
        return [np.mean([row[measure] for row in rows(study, arm)]) for arm in ARMS]

    sut, ut, untied, _ = means("training_macs")
    assert [sut, untied] == pytest.approx([ut, ut], rel=0.16)
    _, ut, _, narrow = means("parameters")
    assert narrow == pytest.approx(ut, rel=0.05)
    for arm in ARMS:
        seeds = sorted(row["seed"] for row in rows(study, arm))
        assert seeds == read_design(STUDIES / f"{study}.yaml").seeds


def test_the_docs_hold_the_table_of_the_stored_runs():
    assert markdown() in (Path(__file__).parents[2] / "docs/results.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_plot_is_drawn(tmp_path):
    plot(tmp_path / "tying.png")
    assert (tmp_path / "tying.png").read_bytes().startswith(b"\x89PNG")
