import pytest
from torch import nn

from isotrain.errors import UserError
from isotrain.training.contract import hook


class Methods(nn.Module):
    def counts(self, batch, extra=None):
        return {}

    @staticmethod
    def on_update(step):
        return step

    def metrics(self, outputs, targets):
        return {}


def test_methods_and_functions_are_hooks():
    model = Methods()
    model.export = lambda folder, tokenizer: folder
    assert hook(model, "counts")(None) == {}
    assert hook(model, "on_update")(3) == 3
    assert hook(model, "export")("there", None) == "there"
    assert hook(model, "logits") is None


@pytest.mark.parametrize("value", [nn.Identity(), ["f1"], {}, dict, lambda outputs, targets: 0])
def test_other_values_are_not(value):
    model = nn.Module()
    model.metrics = value
    assert hook(model, "metrics") is None


def test_a_method_with_other_arguments_is_named():
    with pytest.raises(UserError, match=r"Methods.metrics is called as metrics\(outputs\)"):
        hook(Methods(), "metrics")
