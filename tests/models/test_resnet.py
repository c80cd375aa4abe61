import pytest
import torch

from isotrain.errors import UserError
from isotrain.models.resnet import ResNet


def batch_of(size):
    return {"inputs": torch.randn(size, 1, 9, 13), "targets": torch.arange(size) % 3}


def test_an_image_is_judged_alone_whatever_its_micro_batch():
    torch.manual_seed(0)
    model, batch = ResNet(3, channels=1, widths=[6, 6, 16], depth=2), batch_of(5)
    assert len(model.blocks) == 6
    parts = [model({key: value[i : i + 1] for key, value in batch.items()}) for i in range(5)]
    torch.testing.assert_close(model(batch), {key: sum(p[key] for p in parts) for key in parts[0]})


@torch.no_grad()
def test_init_weights_fills_every_parameter():
    model = ResNet(3)
    for parameter in model.parameters():
        parameter.fill_(torch.nan)
    for module in model.modules():
        model.init_weights(module)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_bf16_parameters_give_an_fp32_loss():
    assert ResNet(3, channels=1).bfloat16()(batch_of(2))["loss"].dtype == torch.float32


def test_an_empty_network_is_refused():
    with pytest.raises(UserError, match="must be positive"):
        ResNet(3, depth=0)
