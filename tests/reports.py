"""Reports for tests, made without training."""

from unittest import mock

from sut.config.files import dump_config, load_config
from sut.model.weights import abstract_model, weights_of
from sut.report import Report
from sut.storage.export_folder import ExportFolder
from sut.tasks import make_task
from tests.support import randomised


def export_untrained(folder, preset, *settings):
    config = load_config(preset, [*settings, "model.kernels=reference"])  # Quick to compile.
    task = make_task(config)
    weights = weights_of(randomised(abstract_model(config.model, task.symbols)))
    ExportFolder(folder).write(config, task, weights, [0])
    ExportFolder(folder).config.write_text(dump_config(config))  # With the paths of its data.
    return folder


def report_on(*runs, **options):
    with mock.patch("sut.inference.sweep.MAX_PASSES", 1):
        return Report.of(*runs, **options)
