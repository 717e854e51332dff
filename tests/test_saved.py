import pytest
import torch

from tests.saved import FOLDER, MODELS, outputs
from torchkreg.layers.saving import FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", MODELS)
def test_every_released_format_opens_whole(name, version):
    saved, model = torch.load(FOLDER / f"{name}-{version}.pt", weights_only=True), MODELS[name]()
    model.load_state_dict(saved["state"])
    results = outputs(model)
    assert results.pop("labels", None) == saved["outputs"].pop("labels", None)
    torch.testing.assert_close(results, saved["outputs"])
    for key in "support_inputs", "support_targets", "support_weights", "support_groups":
        assert getattr(model, key).equal(saved["state"][key])
