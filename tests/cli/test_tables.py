import pytest

from sut.cli.tables import print_footprint, print_scores
from sut.system.printable import si_count


@pytest.mark.parametrize(
    ("count", "shown"),
    [
        (0, "0"),
        (950, "950"),
        (999.6, "1k"),
        (12_345, "12.3k"),
        (999_499, "999k"),
        (999_999, "1M"),
        (16_700_000, "16.7M"),
        (1_200_000_000, "1.2G"),
        (3 * 10**15, "3P"),
    ],
)
def test_a_count_keeps_three_figures(count, shown):
    assert si_count(count) == shown


def test_the_macs_of_a_tiny_model_are_not_rounded_away(capsys):
    print_scores({"valid": {"examples": 2, "macs": 24_600, "macs_without_halting": 49_200}}, {})
    assert capsys.readouterr().out.split()[-3:] == ["2", "12.3k", "50%"]


def test_the_memory_of_a_tiny_model_is_not_rounded_away(capsys):
    sizes = {"parameters": 9, "parameters_by_part": {}, "lengths": {}, "macs": 9}
    print_footprint(sizes | {"memory_bytes": {"total": 2_500_000, "weights": 12_300}})
    assert capsys.readouterr().out.split()[-5:] == ["2.5", "MB", "weights", "12.3", "kB"]


def test_truncation_and_the_beam_have_columns_only_where_they_matter(capsys):
    scores = {"examples": 2, "macs": 2000, "macs_without_halting": 2000}
    print_scores({"valid": scores | {"truncated": 0, "macs_with_beam": 2000}}, {})
    assert capsys.readouterr().out.split()[-3:] == ["2", "1k", "0%"]
    print_scores({"valid": scores | {"truncated": 1, "macs_with_beam": 7000}}, {})
    assert capsys.readouterr().out.split()[-5:] == ["2", "1", "1k", "0%", "3.5k"]
