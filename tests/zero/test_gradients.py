"""Gradients are read, changed and cleared as in plain PyTorch, or the attempt is refused."""

import copy
import itertools
import math
from unittest import mock

import pytest
import torch
from torch import nn

from isotrain.zero import ZeroOptimizer
from isotrain.zero.replicated import ReplicatedGradients
from tests.cases import cases_on_ranks
from tests.zero.awkward import MODELS, Plain
from tests.zero.pair import STAGES, Pair, close, on_model, same_as_plain, sgd


def shards_of_the_gradient(stage):
    build = MODELS["SometimesUsed"]
    pair = Pair(build, stage=stage or 2)
    source = pair.zero
    if stage == 0:
        torch.manual_seed(0)
        pair.model = build()
        source = ReplicatedGradients(pair.model, torch.device("cpu"))
    pair.backward()
    expected = {n: p.grad for n, p in pair.plain.named_parameters() if p.grad is not None}
    shards, counts = source.gradient_shards(), dict.fromkeys(expected, 0)
    for shard in shards:
        part = expected[shard.name].flatten()[shard.offset :][: shard.values.numel()]
        close(shard.values.flatten(), part * pair.size)
        counts[shard.name] += shard.values.numel()
    total = torch.tensor(list(counts.values()))
    torch.distributed.all_reduce(total)
    assert total.tolist() == [grad.numel() for grad in expected.values()]
    for shard in shards:
        shard.values.zero_()  # a view, so the norm sees it
    assert source.clip_grad_norm_(1.0, 1.0) == 0


test_shards_of_the_gradient = cases_on_ranks(
    2, shards_of_the_gradient, [(stage,) for stage in (0, *STAGES)]
)


def torchs_own_clipping(side):
    optimizer, norms = side.wrap(sgd), []
    everything, some = list(side.model.parameters()), list(side.model.blocks[1].parameters())
    for seed, (order, foreach) in enumerate([(2, None), (math.inf, False), (1, True)]):
        side.backward(seed)
        norms.append(nn.utils.clip_grad_norm_(some, 0.01, order, foreach=foreach))
        norms.append(nn.utils.clip_grad_norm_(everything, 0.05, order, foreach=foreach))
        side.backward(seed + 5)
        nn.utils.clip_grad_value_(everything, 0.004, foreach=foreach)
        optimizer.step()
        optimizer.zero_grad()
    return norms


def norms_and_scaling_by_hand(side):
    optimizer = side.wrap(sgd)
    side.backward(0)
    norms = [p.grad.norm() for p in side.model.parameters()]
    norms += [p.grad.detach().data.norm(2) for p in side.model.parameters()]
    for p in side.model.blocks.parameters():
        p.grad /= 3
        p.grad.data.mul_(0.5)
        p.grad *= 5
    norms += [torch.norm(p.grad) for p in side.model.parameters()]
    optimizer.step()
    return norms


def a_grad_scaler_with_an_overflow_on_one_rank(side):
    optimizer, scaler = side.wrap(sgd), torch.amp.GradScaler("cpu", init_scale=64.0)
    for seed in range(4):
        overflow = math.inf if seed == 1 and side.rank == 0 else 1.0
        scaler.scale(side.model(side.batch(seed)) * overflow).backward()
        if seed % 2:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(side.model.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return scaler.get_scale()


@on_model(MODELS["SometimesUsed"])
def asking_for_none(side):
    optimizer, seen = side.wrap(sgd), []
    for route in (0, 1):
        side.backward(0, route)
        seen.append([p.grad is None for p in side.model.parameters()])
        optimizer.step()
        seen.append([p.grad is None for p in side.model.parameters()])
        optimizer.zero_grad()
        seen.append([p.grad is None for p in side.model.parameters()])
    return seen


def clearing_a_part(side):
    optimizer, model = side.wrap(sgd), side.model
    for seed in range(3):
        side.backward(seed)
        model.blocks[0].zero_grad()  # not stepped
        model.blocks[1].zero_grad(set_to_none=False)  # stepped, by decay and momentum
        model.head.weight.grad = None
        model.head.bias.grad.zero_()
        del model.first.bias.grad
        if seed == 1:
            side.backward(9)
        optimizer.step()
        optimizer.zero_grad()


def reading_and_replacing_a_whole_gradient(side):
    optimizer, weight = side.wrap(sgd), side.model.blocks[1].up.weight
    side.backward(0)
    whole = optimizer.full_gradient(weight) if side.sharded else weight.grad.clone()
    weight.grad = whole.sign() / 50
    optimizer.step()
    return whole


def other_uses_are_refused(side):
    optimizer, weight = side.wrap(sgd), side.model.head.weight
    side.backward(0)
    uses = [lambda g: g.sum(), lambda g: g * weight, lambda g: g.add_(1), lambda g: g[0]]
    uses += [lambda g: g.clone(), lambda g: g.numpy(), lambda g: g.tolist(), lambda g: g.isnan()]
    for use in uses if side.sharded else ():
        with side.refused(r"head\.weight is sharded.*full_gradient"):
            use(weight.grad)
    kept = weight.grad
    optimizer.step()
    optimizer.zero_grad()
    side.backward(1)
    if side.sharded:
        with side.refused("used up"):
            kept.norm()
    optimizer.step()


def a_norm_on_one_rank_is_refused(side):
    optimizer = side.wrap(sgd)
    side.backward(0)
    nn.utils.clip_grad_norm_(side.model.parameters(), 0.05)
    if side.sharded:
        with side.refused("All ranks must make the same calls"):
            optimizer.step() if side.rank else side.model.head.weight.grad.norm()
    optimizer.step()


LOOPS = [
    torchs_own_clipping,
    norms_and_scaling_by_hand,
    a_grad_scaler_with_an_overflow_on_one_rank,
    asking_for_none,
    clearing_a_part,
    reading_and_replacing_a_whole_gradient,
    other_uses_are_refused,
    a_norm_on_one_rank_is_refused,
]
test_loops_that_use_gradients = cases_on_ranks(
    2, same_as_plain, list(itertools.product(LOOPS, STAGES))
)


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = Plain(), Plain()

    def forward(self, x, phase):
        fake = self.generator.body(self.generator.first(x), 0)
        if phase == "critic":
            return self.critic(fake.detach()) - self.critic(x)
        return -self.critic(fake)


@on_model(Gan)
def two_optimizers_in_one_container(side, clearing, root, options):
    model, parts = side.model, dict(side.model.named_children())
    inner = {name: sgd(part.parameters()) for name, part in parts.items()}
    options = {"chunk_size": "8KiB", **options}
    outer = {
        name: side.wrap(inner[name], model if root == "container" else parts[name], **options)
        for name in parts
    }
    norms = []
    for seed, phase in enumerate(["critic", "critic", "generator"] * 2):
        if clearing == "freezing":
            model.requires_grad_(False).zero_grad()
            parts[phase].requires_grad_(True)
        elif clearing == "each parameter":
            for p in parts[phase].parameters():
                p.grad = None
        else:
            owners = {"wrapper": outer, "inner": inner, "part": parts, "container": {phase: model}}
            owners[clearing][phase].zero_grad()
        side.backward(seed, phase)
        side.backward(seed + 10, phase)
        if side.sharded:
            norms.append(outer[phase].clip_grad_norm_(0.02, side.size if "exact" in options else 1))
        else:
            norms.append(nn.utils.clip_grad_norm_(parts[phase].parameters(), 0.02))
        outer[phase].step()
    if side.sharded:
        whole, read = outer["critic"].full_model_state_dict(), outer["critic"].model.state_dict()
        close(whole, read if side.rank == 0 else {})
    return norms


WAYS = [(way, "container", {}) for way in ("wrapper", "inner", "part", "each parameter")]
WAYS += [("each parameter", "part", {})]
for unguarded in ({"guarded": False}, {"guarded": False, "exact": True}):
    WAYS += [(way, "container", unguarded) for way in ("wrapper", "container", "freezing")]
CASES = [(two_optimizers_in_one_container, stage, *way) for way in WAYS for stage in STAGES]
test_a_gan_however_it_clears_its_gradients = cases_on_ranks(2, same_as_plain, CASES)


@pytest.mark.parametrize("exact", [False, True])
def test_one_rank_adds_later_gradients_without_joining_them(exact):
    plain = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    model = copy.deepcopy(plain)
    optimizer = ZeroOptimizer(model, torch.optim.SGD, exact=exact, guarded=False)
    for number, x in enumerate(torch.randn(3, 5, 4)):
        plain(x).square().sum().backward()
        with mock.patch.object(torch, "cat", wraps=torch.cat) as cat:
            model(x).square().sum().backward()
        assert cat.call_count == (number == 0)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(optimizer.full_gradient(ours), theirs.grad)
