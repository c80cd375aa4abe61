"""A model built on the meta device gets the weights that it would get if built whole."""

import zlib

import pytest
import torch
from torch import nn

from isotrain.zero import ZeroError, ZeroOptimizer, initial_values
from tests.cases import cases_on_ranks
from tests.zero.awkward import MODELS, Plain
from tests.zero.pair import Pair, close, sgd


def init(name, module):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    for parameter in module.parameters(recurse=False):
        if name == "head" and not parameter.isnan().any():  # tied, and filled by an earlier owner
            parameter *= 0.5
        else:
            parameter.copy_(torch.randn(parameter.shape, generator=generator) / 4)
    for buffer in module.buffers(recurse=False):
        buffer.fill_(1)


def built_whole(cls):
    model = cls()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(torch.nan)
        for name, module in model.named_modules():
            init(name, module)
    return model


def on_meta(cls):
    with torch.device("meta"):
        return cls()


def test_initial_values_follow_ties():
    values = dict(initial_values(on_meta(MODELS["Tied"]), init))
    close(values, dict(built_whole(MODELS["Tied"]).named_parameters()))


def trains_from_meta(name, stage):
    pair = Pair(lambda: built_whole(MODELS[name]))
    pair.model = on_meta(MODELS[name])
    pair.zero = ZeroOptimizer(pair.model, sgd(pair.model.parameters()), stage=stage, init=init)
    pair.check()
    pair.update()
    pair.check()


CASES = [(name, 3) for name in ("Tied", "Recurrent", "Buffers", "OddShapesAndStrides")]
test_training_from_the_meta_device = cases_on_ranks(2, trains_from_meta, [*CASES, ("Tied", 1)])


def test_a_parameter_that_nothing_fills_is_named():
    def forgetful(name, module):
        if not isinstance(module, nn.LayerNorm):
            init(name, module)

    with pytest.raises(ZeroError, match=r"left blocks\.0\.norm\.weight unfilled"):
        ZeroOptimizer(on_meta(Plain), torch.optim.SGD, stage=3, init=forgetful)
    with pytest.raises(ZeroError, match="nothing to fill them"):
        ZeroOptimizer(on_meta(Plain), torch.optim.SGD, stage=3)
