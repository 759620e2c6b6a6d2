import json


def test_info_measures_a_block_of_running_text(command):
    small = ["model.steps=1", "model.kernels=reference", "data.block_size=48", "--json"]
    assert json.loads(command("info", "text-small", *small).out)["lengths"] == {"decoder": 48}
