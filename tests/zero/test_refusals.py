"""What cannot be sharded is refused by name, and ranks that disagree never hang."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn, optim

from isotrain.zero import ZeroError, ZeroOptimizer
from tests.harness import on_ranks
from tests.zero.awkward import Plain


def aliased():
    model = Plain()
    model.head.weight = nn.Parameter(model.first.weight.detach().t())
    return model


@pytest.mark.parametrize(
    ("build", "optimizer", "options", "message"),
    [
        (Plain, optim.LBFGS, {}, "LBFGS re-evaluates a closure"),
        (Plain, optim.SparseAdam, {}, "sparse gradients"),
        (Plain, "adamw", {}, "optimizer or its class"),
        (Plain, optim.SGD, {"stage": 4}, "no ZeRO stage 4"),
        (Plain, optim.SGD, {"chunk_size": "big"}, "'big' is not a size"),
        (Plain, optim.SGD, {"stage": 3, "blocks": ["layers.*"]}, "matches the block 'layers"),
        (Plain, optim.SGD, {"params": [nn.Parameter(torch.ones(1))]}, "not in the model"),
        (nn.ReLU, optim.SGD, {}, "no parameters"),
        (aliased, optim.SGD, {}, "first.weight and head.weight .* same memory"),
        (lambda: nn.Sequential(nn.Embedding(4, 4, sparse=True)), optim.SGD, {}, "0 makes sparse"),
        (lambda: nn.LazyLinear(3), optim.SGD, {}, "weight is lazy"),
    ],
)
def test_refused_at_construction(build, optimizer, options, message):
    with pytest.raises(ZeroError, match=message):
        ZeroOptimizer(build(), optimizer, **options)


def test_refused_later():
    model = Plain()
    with pytest.raises(ZeroError, match="lr= goes with an optimizer class"):
        ZeroOptimizer(model, optim.SGD(model.parameters()), lr=0.1)
    zero = ZeroOptimizer(model, optim.SGD)
    with pytest.raises(ZeroError, match="cannot be added"):
        zero.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(ZeroError, match=r"head\.weight has a sparse gradient"):
        F.embedding(torch.tensor([0]), model.head.weight, sparse=True).sum().backward()
    model.zero_grad()
    model.double()
    with pytest.raises(ZeroError, match="changed its shape, dtype or device"):
        zero.step()


def test_stage_3_still_notices_a_saved_tensor_that_was_overwritten():
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.Sigmoid()))
    ZeroOptimizer(model, optim.SGD, stage=3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(torch.ones(2)).mul_(2).sum().backward()


def disagree():
    last = dist.get_rank() == dist.get_world_size() - 1
    zero = ZeroOptimizer(Plain(), optim.SGD, stage=3)
    with pytest.raises(ZeroError, match=r"step.*checkpoint|checkpoint.*step"):
        zero.step() if last else zero.full_model_state_dict()
    with pytest.raises(ZeroError, match="different models"):
        ZeroOptimizer(nn.Linear(2, 2 + last), optim.SGD)
    with pytest.raises(ZeroError, match="max_norm"):
        ZeroOptimizer(nn.Embedding(2, 2, max_norm=1.0), optim.SGD)
    with pytest.raises(ZeroError, match="without DDP"):
        ZeroOptimizer(nn.parallel.DistributedDataParallel(Plain()), optim.SGD)


def test_ranks_that_disagree_all_get_an_error():
    on_ranks(disagree, 3)


def test_importing_the_library_installs_no_hook():
    hooks = "torch.nn.modules.module._global_module_registration_hooks"
    code = f"import torch, isotrain.zero; assert not {hooks}"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
