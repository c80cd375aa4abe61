"""The wrapper behaves like a plain optimizer in the many loops that people write."""

import copy
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from isotrain.zero import ZeroError, ZeroOptimizer
from isotrain.zero.guarded.placeholder import Placeholder
from tests.cases import call, cases_on_ranks
from tests.zero.awkward import MODELS, Plain
from tests.zero.pair import STAGES, Pair, close, sgd


def accumulation_in_any_mix(stage):
    pair = Pair(MODELS["SometimesUsed"], stage=stage)
    for syncs in [(True, True), (False, True), (True, False), (False, False)]:
        for sync in syncs:
            pair.backward(sync=sync)
        pair.step()  # without clipping
        pair.zero_grad()
    pair.check()


def no_sync_keeps_gradients_local(stage):
    pair = Pair(Plain, stage=stage)
    pair.backward(sync=False)
    assert all(type(p.grad) is torch.Tensor for p in pair.model.parameters())
    pair.backward()
    assert all(type(p.grad) is Placeholder for p in pair.model.parameters())


def backward_and_clipping_after_clipping(stage):
    pair = Pair(Plain, stage=stage)
    pair.backward()
    pair.clip(0.05)
    pair.backward()
    pair.clip(0.05)
    pair.clip(math.inf)
    pair.step()
    pair.check()


def other_ways_to_clear_gradients(stage):
    pair = Pair(MODELS["SometimesUsed"], stage=stage)
    pair.backward()
    for model in (pair.model, pair.plain):
        model.zero_grad()  # discards that pass
    for _ in range(2):
        pair.backward()
        pair.step()
        for parameter in [*pair.model.parameters(), *pair.plain.parameters()]:
            parameter.grad = None
    for _ in range(5):
        pair.backward()
        pair.step()
        pair.zero_grad(set_to_none=False)
    pair.check()


def own_collectives_between_the_calls(stage):
    for name in ("DetachedOnSomeRanks", "ReentrantToTheEnd", "Experts"):
        pair = Pair(MODELS[name], stage=stage, chunk_size=64)
        for _ in range(2):
            pair.backward()
            dist.barrier()
            pair.step()
            pair.zero_grad()
        pair.check()


def several_graphs_at_once(stage):
    pair = Pair(Plain, stage=stage)
    for model in (pair.model, pair.plain):
        first, second = model(*pair.batch(0)), model(*pair.batch(1))
        first.backward(retain_graph=True)
        (first + second).backward()
    pair.clip()
    pair.step()
    pair.check()


def gradients_assigned_by_hand(stage):
    pair = Pair(Plain, stage=stage)
    for model in (pair.model, pair.plain):
        params = list(model.parameters())
        for p, grad in zip(params, torch.autograd.grad(model(*pair.batch(0)), params), strict=True):
            p.grad = grad
    pair.step()
    pair.check()


def an_overflow_on_one_rank_shows_on_all(stage):
    pair = Pair(Plain, stage=stage)
    (pair.model(*pair.batch(0)) * (math.inf if pair.rank == 1 else 1.0)).backward()
    assert not pair.zero.clip_grad_norm_(math.inf, grad_scale=1024.0).isfinite()
    pair.zero.zero_grad()
    (pair.model(*pair.batch(0)) * 1024).backward()
    pair.plain(*pair.batch(0)).backward()
    expected = nn.utils.clip_grad_norm_(pair.plain.parameters(), 0.05)
    close(pair.zero.clip_grad_norm_(0.05, grad_scale=1024.0), expected)
    pair.step()
    pair.check()


def freezing_and_unfreezing(stage):
    pair = Pair(MODELS["Frozen"], stage=stage, offload=True)
    pair.update()
    for model in (pair.model, pair.plain):
        model.blocks[1].requires_grad_(True)
        model.head.weight.requires_grad_(False)
    pair.update()
    pair.update()
    pair.check()


def weights_edited_and_loaded_between_updates(stage):
    for offload in (False, True):
        pair = Pair(Plain, stage=stage, offload=offload)
        start = copy.deepcopy(pair.plain.state_dict())
        pair.update()
        for parameter in [*pair.model.parameters(), *pair.plain.parameters()]:
            parameter.data.clamp_(-0.2, 0.2)
        pair.update()
        pair.check()
        for model in (pair.model, pair.plain):
            model.load_state_dict(start)
        pair.update()
        pair.check()


def shards_written_in_place(stage):
    pair = Pair(MODELS["Frozen"], stage=stage, offload=True)
    pair.check()  # leaves stage 3's blocks gathered, and so stale
    with torch.no_grad():
        for values in [*(shard.values for shard in pair.zero.shards()), *pair.plain.parameters()]:
            values *= 2
    pair.zero.refresh()
    pair.evaluate()
    pair.check()


def a_copy_of_the_model_is_independent(stage):
    pair = Pair(Plain, stage=stage)
    twin, before = copy.deepcopy(pair.model), copy.deepcopy(pair.plain)
    pair.backward()
    twin.zero_grad()
    pair.step()
    pair.check()
    if pair.rank == 0:
        close(twin(*pair.batch(0)), before(*pair.batch(0)))


def a_second_wrapper_takes_over(stage):
    pair = Pair(Plain, stage=stage)
    pair.update()
    first, pair.reference = pair.zero, sgd(pair.plain.parameters())
    pair.zero = ZeroOptimizer(pair.model, sgd(pair.model.parameters()), stage=stage % 3 + 1)
    pair.update()
    pair.check()
    with pytest.raises(ZeroError, match="taken over"):
        first.step()


def parameters_outside_the_optimizer(stage):
    pair = Pair(Plain, lambda params: sgd(list(params)[5:]), stage=stage)
    for _ in range(2):
        pair.backward()
        pair.step()
        pair.zero_grad()
    pair.check()


def recovery_from_a_backward_that_raised(stage):
    pair = Pair(Plain, stage=stage)
    hook = pair.model.blocks[1].up.weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pair.model(*pair.batch(0)).backward()
    hook.remove()
    pair.zero_grad()
    pair.update()
    pair.check()


def uneven_numbers_of_passes(stage):
    pair = Pair(Plain, stage=stage)
    for schedule in ([[0, 1], [0], [0]], [[2]], [[0, 1, 2], [1]]):
        for ranks in schedule:
            pair.backward(ranks)
        pair.clip()
        pair.step()
        pair.zero_grad()
    pair.check()


def two_optimizers_on_one_model(stage):
    pair = Pair(MODELS["DetachedOnSomeRanks"], lambda params: sgd(list(params)[:9]), stage=stage)
    reference = sgd(list(pair.plain.parameters())[9:])
    second = ZeroOptimizer(pair.model, sgd(list(pair.model.parameters())[9:]), stage=stage)
    for _ in range(2):
        for model in (pair.model, pair.plain):
            model(*pair.batch(3)).backward()
        for optimizer in (pair.zero, second, pair.reference, reference):
            optimizer.step()
        pair.model.zero_grad()
        pair.plain.zero_grad()
    pair.check()


def in_a_subgroup(stage):
    group, _ = dist.new_subgroups_by_enumeration([[0], [1, 2]])
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(4, 1, bias=False))
    zero = ZeroOptimizer(model, torch.optim.SGD, lr=1.0, stage=stage, process_group=group)
    before = model[0].weight.detach().clone()
    model(torch.full((4,), float(dist.get_rank()))).sum().backward()
    zero.step()
    close(model[0].weight.detach(), before - (1.5 if dist.get_rank() else 0.0))


LOOPS = [
    accumulation_in_any_mix,
    no_sync_keeps_gradients_local,
    backward_and_clipping_after_clipping,
    other_ways_to_clear_gradients,
    own_collectives_between_the_calls,
    several_graphs_at_once,
    gradients_assigned_by_hand,
    an_overflow_on_one_rank_shows_on_all,
    freezing_and_unfreezing,
    weights_edited_and_loaded_between_updates,
    shards_written_in_place,
    a_copy_of_the_model_is_independent,
    a_second_wrapper_takes_over,
    parameters_outside_the_optimizer,
    recovery_from_a_backward_that_raised,
]
test_loops_at_every_stage = cases_on_ranks(2, call, list(itertools.product(LOOPS, STAGES)))


CASES = itertools.product([uneven_numbers_of_passes, two_optimizers_on_one_model], (1, 2))
test_ranks_that_do_different_things = cases_on_ranks(3, call, [*CASES, (in_a_subgroup, 3)])
