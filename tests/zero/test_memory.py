"""What a rank really holds, counted over the storage of every live tensor."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from isotrain.zero import ZeroOptimizer
from tests.cases import cases_on_ranks
from tests.zero.pair import STAGES, rank_and_size

LAYERS, WIDTH = 24, 130
MODEL_BYTES = LAYERS * WIDTH * WIDTH * 4


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))
        self.unused = nn.Parameter(torch.zeros(WIDTH))  # first in the default order of reduction

    def init_weights(self, module):
        for parameter in module.parameters(recurse=False):
            parameter.normal_(std=0.1)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.float().square().mean()


class Meter(TorchDispatchMode):
    """Follows the storage of all that torch makes while it is active, in units of the model."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakSet(), 0.0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and not leaf.is_meta:
                self.storages.add(leaf.untyped_storage())
        self.peak = max(self.peak, self.now)
        return result

    @property
    def now(self):
        return sum(storage.nbytes() for storage in self.storages) / MODEL_BYTES


def holds_its_share(stage, elementwise):
    rank, size = rank_and_size()
    x = torch.randn(1, WIDTH)
    with Meter() as meter:
        model = Deep()
        model.blocks.append(nn.Identity())
        model.last = nn.Linear(1, 1, dtype=torch.float64)  # a chunk that never gets a gradient
        options = {"stage": stage, "chunk_size": "64KiB", "elementwise": elementwise}
        zero = ZeroOptimizer(model, torch.optim.Adam, **options)
        model(x).backward()
        zero.step()
        meter.peak = 0.0
        model(x).backward()
    state = [value for entry in zero.state.values() for value in entry.values()]
    assert sum(value.nbytes for value in state) / MODEL_BYTES == pytest.approx(2 / size, abs=0.01)
    weights, gradients = (1 / size if stage == 3 else 1), (1 if stage == 1 else 1 / size)
    planned = zero.plan.memory(rank)
    assert planned.weights / MODEL_BYTES == pytest.approx(weights, abs=0.01)
    assert planned.gradients / MODEL_BYTES == pytest.approx(gradients, abs=0.01)
    buffers = planned.buffers / MODEL_BYTES
    assert buffers < 0.25
    held = weights + gradients + 2 / size
    assert held - 0.01 <= meter.now <= meter.peak <= held + buffers + 2 / LAYERS


test_each_stage_holds_its_share = cases_on_ranks(
    3, holds_its_share, [*((stage, True) for stage in STAGES), (3, False)]
)


def never_whole(frozen):
    with Meter() as meter:
        with torch.device("meta"):
            model = Deep()
        model.blocks[1:].requires_grad_(not frozen)
        trainable = [p for p in model.parameters() if p.requires_grad]
        zero = ZeroOptimizer(model, torch.optim.SGD, params=trainable, stage=3)
        with torch.autocast("cpu", enabled=not frozen):
            loss = model(torch.randn(1, WIDTH))
        assert meter.peak < 0.5 + 4 / LAYERS
        assert sum(p.untyped_storage().nbytes() > 4 for p in model.blocks.parameters()) <= 1
        loss.backward()
        zero.step()
    assert all(p.untyped_storage().nbytes() <= 4 for p in model.blocks.parameters())


test_stage_3_never_holds_a_meta_model_whole_even_under_autocast_or_frozen = cases_on_ranks(
    2, never_whole, [(False,), (True,)]
)


@pytest.mark.parametrize("stage", STAGES)
def test_nothing_outlives_the_model_and_its_optimizer(stage):
    with Meter() as meter:
        model = Deep()
        zero = ZeroOptimizer(model, torch.optim.Adam, stage=stage)
        model(torch.randn(1, WIDTH)).backward()
        zero.step()
    del model, zero
    gc.collect()
    assert meter.now == 0
