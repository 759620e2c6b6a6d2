"""The doctor passes a sound back end and catches faulty ones, and every command then falls back."""

import json

import jax
import jax.numpy as jnp
import pytest

import sut
from sut import doctor, kernels
from sut.config.files import load_config
from sut.doctor import comparing, fallback
from sut.kernels.reference import Reference
from sut.parallel import partitioner
from tests.support import TIMED, TINY, read_metrics, small_config


@jax.custom_vjp
def with_half_the_gradient(x):
    return x


with_half_the_gradient.defvjp(lambda x: (x, None), lambda _, dy: (dy / 2,))


class WrongGradient(Reference):
    def run_experts(self, *arguments):
        return with_half_the_gradient(super().run_experts(*arguments))


class ReadsHaltedRows(Reference):
    def map_experts(self, experts, chosen, pairs):
        y = super().map_experts(experts, chosen, pairs)
        return y if chosen is None else y + 0 * pairs.x.sum()


class FailsOnAnEmptyExpert(Reference):
    def run_experts(self, experts, chosen, pairs):
        tokens = ((chosen == 0) & self.mask[..., None]).sum()
        y = super().run_experts(experts, chosen, pairs)
        return y * jnp.where(tokens == 0, 2, 1)


class DoesNotCompile(Reference):
    def run_experts(self, *_):
        raise RuntimeError("no kernel image\nand pages more")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("back_end", "problem"),
    [
        (WrongGradient, "it is off by"),
        (ReadsHaltedRows, "it gives numbers that are not finite"),
        (FailsOnAnEmptyExpert, "it is off by"),
        (DoesNotCompile, "RuntimeError: no kernel image"),
    ],
)
def test_a_faulty_back_end_is_caught(back_end, problem):
    (finding,) = comparing.examine(small_config(), back_end, ["feed_forward"], shape=(2, 9))
    assert finding.problem.startswith(problem)


def test_any_router_can_be_examined():
    config = small_config(feed_forward={"experts": 4, "top_k": 2, "router": "sigmoid"})
    (finding,) = comparing.examine(config, Reference, ["feed_forward"], shape=(2, 9))
    assert finding.problem is None


@pytest.fixture
def one_check(monkeypatch):
    monkeypatch.setattr(comparing, "CHECKS", {"feed_forward": comparing.CHECKS["feed_forward"]})


@pytest.mark.slow
def test_the_command_passes_this_machines_back_end(command, one_check):
    result = command("doctor", "model.width=16", "--json")
    found = json.loads(result.out)
    assert (result.status, found["passed"], found["versions"]["jax"]) == (0, True, jax.__version__)
    assert found["checks"][0]["gradient_error"] < 0.05


def test_the_command_names_a_failure_and_exits_with_1(command, one_check, monkeypatch):
    monkeypatch.setattr(doctor, "select_kernels", lambda _: DoesNotCompile)
    result = command("doctor", TINY, "model.kernels=gpu")
    assert result.status == 1
    assert "no kernel image" in result.out
    assert "gpu kernels fail on this device. Set model.kernels=tiled" in result.err


class OnlyAtTheDoctorsShape(Reference):
    def run_experts(self, *arguments):
        if self.mask.shape != comparing.SHAPE:
            raise RuntimeError("no kernel image")
        return super().run_experts(*arguments)


class WrongOutput(Reference):
    def run_experts(self, *arguments):
        return 2 * super().run_experts(*arguments)


@pytest.fixture
def accelerator(monkeypatch):
    """Call it with the back end that stands for `gpu`."""

    def install(back_end):
        def select(name, *device):
            return back_end if kernels.resolve_kernels(name) == "gpu" else sound(name, *device)

        sound = kernels.select_kernels
        # In place of plain XLA, since its programs are compiled already.
        monkeypatch.setattr(kernels, "FALLBACK", kernels.resolve_kernels("auto"))
        monkeypatch.setattr(kernels, "PLAIN_XLA", (kernels.FALLBACK,))
        monkeypatch.setattr(kernels, "failed", set())
        monkeypatch.setattr(fallback, "_passed", set())
        monkeypatch.setattr(fallback, "on_accelerator", lambda: True)
        monkeypatch.setattr(fallback, "_used", lambda _: {comparing.SHAPE: ["feed_forward"]})
        for module in (kernels, partitioner):
            monkeypatch.setattr(module, "select_kernels", select)

    return install


def test_training_goes_on_and_says_so_once(accelerator, command, finished_run, tmp_path):
    accelerator(OnlyAtTheDoctorsShape)
    result = command("train", TINY, "model.kernels=gpu", "--out", tmp_path / "run")
    assert (result.status, result.err.count("gpu kernels failed on this device")) == (0, 1)
    assert "RuntimeError: no kernel image" in result.err
    found, expected = (read_metrics(run)[-1] for run in (tmp_path / "run", finished_run))
    assert all(found[name] == expected[name] for name in expected if name not in TIMED)


@pytest.mark.parametrize("back_end", [WrongOutput, OnlyAtTheDoctorsShape])
def test_a_loaded_model_goes_on_and_says_so_once(back_end, accelerator, finished_run, capsys):
    lines = ["(a (and b))\ta", "(not c)\t(not c)"]
    expected = sut.load(finished_run).explain(lines)
    accelerator(back_end)
    for _ in range(2):
        assert sut.load(finished_run, ["model.kernels=gpu"]).explain(lines) == expected
    assert capsys.readouterr().err.count("gpu kernels failed on this device") == 1


@pytest.mark.slow
def test_a_wrong_gradient_matters_only_to_training(accelerator):
    accelerator(WrongGradient)
    for training in (False, True):
        fallback.check_kernels(small_config(kernels="gpu"), training=training)
        assert kernels.failed == ({"gpu"} if training else set())


@pytest.mark.slow
def test_attention_is_checked_on_long_rows_too(accelerator, monkeypatch):
    class WrongOnLongRows(Reference):
        def fuses_attention(self, queries, *_):
            return queries.shape[1] > 1024

        def attend(self, queries, *_):
            return queries

    used = fallback._used
    accelerator(WrongOnLongRows)
    monkeypatch.setattr(fallback, "_used", used)
    config = small_config(kernels="gpu", layout="classifier", halting=False)
    fallback.check_kernels(config, training=False)
    assert kernels.failed == {"gpu"}


def test_a_fault_that_plain_xla_has_too_is_not_blamed_on_the_kernels(accelerator, capsys):
    accelerator(Reference)
    with pytest.raises(ZeroDivisionError):
        fallback.compiled(lambda: 1 / 0, "gpu")
    assert (kernels.failed, capsys.readouterr().err) == (set(), "")


@pytest.mark.parametrize("old_name", ["pallas", "mosaic"])
def test_a_run_stored_with_an_old_back_end_opens_on_any_machine(old_name, run):
    stored = run / "config.yaml"
    stored.write_text(stored.read_text().replace("kernels: auto", f"kernels: {old_name}"))
    assert load_config(stored).model.kernels == "gpu"
    assert sut.load(run).config.model.kernels == "auto"
