"""What is there for clusters: groups of ranks, the overlapped gather, sums, reuse and offload."""

import copy
import gc
import itertools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

from isotrain.zero import ZeroError, ZeroOptimizer, chunk, search_chunks
from isotrain.zero import optimizer as wrapper
from tests.cases import FOLDER, call, cases_on_ranks
from tests.zero.awkward import MODELS, WIDTH, Plain
from tests.zero.pair import STAGES, Pair, close
from tests.zero.rehearsal import rehearsed
from tests.zero.test_models import train
from tests.zero.test_paths import Routed


def in_groups(size, stage, folder):
    pair = Pair(lambda: Routed("layer drop"), stage=stage, group_size=size)
    owned = sum(shard.values.numel() for shard in pair.zero.shards())
    total = sum(p.numel() for p in pair.plain.parameters())
    assert owned == pytest.approx(total / size, rel=0.05)
    pair.backward()
    pair.clip(0.05)  # the passes after it add to a gradient that has crossed the groups
    pair.backward([3])
    train(pair)
    pair.zero.save(f"{folder}/{size}{stage}")
    whole = Pair(lambda: Routed("layer drop"), stage=stage % 3 + 1)
    whole.zero.load(f"{folder}/{size}{stage}")
    pair.model, pair.zero = whole.model, whole.zero
    pair.update()
    pair.check()


def groups_that_are_refused():
    with pytest.raises(ZeroError, match="group_size=3 must divide the 4 ranks"):
        Pair(Plain, group_size=3)
    with pytest.raises(ZeroError, match="exact cannot hold with group_size"):
        Pair(Plain, group_size=2, exact=True)


GROUPS = [(in_groups, 2, 1, FOLDER), (in_groups, 1, 2, FOLDER)]
GROUPS += [(rehearsed, in_groups, 2, 3, FOLDER), (groups_that_are_refused,)]
test_groups_of_ranks = cases_on_ranks(4, call, GROUPS)


def overlapped(name, stage):
    pair = Pair(MODELS[name], stage=stage, overlap=True)
    train(pair)
    pair.update()
    assert pair.zero._reducer.arrivals._pending
    close(copy.deepcopy(pair.model.state_dict()), pair.plain.state_dict())
    pair.update()
    pair.evaluate()
    pair.zero.wait_for_weights()
    assert type(pair.model.first.weight) is nn.Parameter


def the_first_block_does_not_wait_for_the_last():
    pair, seen = Pair(Plain, overlap=True), []
    pair.update()
    first, last = pair.model.blocks[0].up.weight, pair.model.blocks[2].up.weight
    pair.model.blocks[0].register_forward_pre_hook(lambda *_: seen.extend(map(type, (first, last))))
    pair.update()
    assert [cls is nn.Parameter for cls in seen] == [True, False]


def sums_are_in_fp32(stage, device="cpu"):
    """In bf16, 256 + 0.25 is 256."""
    model = nn.Sequential(nn.Linear(64, 1, bias=False)).to(device)
    zero = ZeroOptimizer(model, optim.SGD, stage=stage, param_dtype=torch.bfloat16)
    model(torch.full((64,), 0.25 if dist.get_rank() else 256).to(device, torch.bfloat16)).backward()
    total = 256 + 0.25 * (dist.get_world_size() - 1)
    assert {value for s in zero.gradient_shards() for value in s.values.flatten().tolist()} == {
        total
    }


def communicators_are_reused():
    with mock.patch.object(dist, "new_group", wraps=dist.new_group) as made:
        alive = [Pair(Plain) for _ in range(2)]
        assert alive[0].zero._peers._data is not alive[1].zero._peers._data
        del alive
        made.reset_mock()
        for stage in STAGES:
            gc.collect()
            train(Pair(Plain, stage=stage))
    assert not made.called


class ManySmall(Routed):
    def __init__(self):
        super().__init__("straight", 33)


def a_state_dict_of_an_earlier_plan_loads(build, options, version=1):
    def adam(params):
        params = list(params)
        return optim.Adam([{"params": params[1::2]}, {"params": params[::2], "lr": 1e-4}])

    def earlier_plan(*arguments, **given):
        return search_chunks(*arguments, **given | {"version": version})

    with mock.patch.object(wrapper, "search_chunks", earlier_plan):
        old = Pair(build, adam, chunk_size="auto", **options)
    new = Pair(build, adam, chunk_size="auto", **options)
    assert old.zero.plan.chunks != new.zero.plan.chunks
    old.update()
    state = copy.deepcopy(old.zero.state_dict())
    del state["plan_version"]
    state |= {"plan_version": version} if version > 1 else {}
    new.model.load_state_dict(old.model.state_dict())
    new.zero.load_state_dict(state)
    old.model, old.zero = new.model, new.zero
    old.update()
    old.check()


def wide():
    model = Plain()
    model.spare = nn.ParameterList(torch.randn(2**18 + 3) for _ in range(16))
    model.register_forward_hook(lambda _, x, loss: loss + sum(p[::999].sum() for p in model.spare))
    return model


CASES = [
    (overlapped, *case) for case in zip(["Tied", "Transformer", "ReadOutside"], STAGES, strict=True)
]
CASES += [(the_first_block_does_not_wait_for_the_last,), (communicators_are_reused,)]
CASES += [(sums_are_in_fp32, stage) for stage in STAGES]
CASES += [(a_state_dict_of_an_earlier_plan_loads, wide, {"offload": True})]
CASES += [(a_state_dict_of_an_earlier_plan_loads, ManySmall, {"stage": 3})]
test_the_nccl_branch_at_scale = cases_on_ranks(3, rehearsed, CASES)


class Large(nn.Module):
    """25 matrices of 1 MiB: three ranks own eight each, and share the one that is left."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(512, 512) for _ in range(25))

    def forward(self, x, _):
        x = x.flatten().repeat(512)[:1024].view(2, 512)
        for block in self.blocks:
            x = x + block(x).tanh()
        return x.square().mean()


def large_tensors_have_one_owner(stage):
    pair = Pair(Large, stage=stage, chunk_size="auto")
    sizes = [shard.values.numel() for shard in pair.zero.shards() if "weight" in shard.name]
    assert sizes.count(512**2) == 8 and len(sizes) == 9
    train(pair)


CASES = [(large_tensors_have_one_owner, stage) for stage in STAGES]
CASES += [(a_state_dict_of_an_earlier_plan_loads, Large, {"stage": 3}, 2)]
CASES += [(a_state_dict_of_an_earlier_plan_loads, Large, {"offload": True}, 1)]
on_gloo = pytest.mark.skipif("REHEARSE_NCCL" in os.environ, reason="NCCL's plan has no owners")
test_large_tensors_on_gloo = on_gloo(cases_on_ranks(3, call, CASES))


AWKWARD = [name for name in MODELS if name != "FewerElementsThanRanks"]
OVERLAPS = list(itertools.product([call, rehearsed], [overlapped], AWKWARD, (2, 3)))
test_every_awkward_model_with_overlap = pytest.mark.slow(
    cases_on_ranks(2, call, OVERLAPS, timeout=400)
)


def test_offloaded_weights_go_to_the_host_only_after_an_edit():
    pair = Pair(Plain, offload=True, chunk_size="auto")
    edits = [lambda w: None, torch.Tensor.neg_, lambda w: w.copy_(w.flip(0)), lambda w: None]
    pair.update()
    for edit, copies in zip(edits, [0, 1, 1, 0], strict=True):
        for model in (pair.model, pair.plain):
            edit(model.blocks[0].up.weight.data)
        with mock.patch.object(chunk.torch, "where", wraps=torch.where) as compared:
            pair.update()
        assert compared.call_count == copies
    pair.check()


def test_many_small_blocks_stay_whole_unless_the_chunks_are_smaller():
    model = ManySmall()
    assert search_chunks(model, 2, stage=3).whole_blocks == 33
    assert "33 small blocks stay whole" in str(search_chunks(model, 2, stage=3))
    assert search_chunks(model, 2, stage=3, chunk_size="2KiB").whole_blocks == 0
    assert search_chunks(Plain(), 2, stage=3).whole_blocks == 0
    with torch.device("meta"):
        deep = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(1000)))
    assert search_chunks(deep, 2, stage=3).whole_blocks == 2**24 // 2**16
    model.blocks.append(nn.Sequential(nn.Linear(WIDTH, 10**4)))
    assert {spec.block for spec in search_chunks(model, 2, stage=3).chunks} == {None, "blocks.33"}
