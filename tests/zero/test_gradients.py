"""Gradients are read, changed and cleared as in plain PyTorch, or the attempt is refused."""

import torch

from isotrain.zero.replicated import ReplicatedGradients
from tests.harness import on_ranks
from tests.zero.awkward import MODELS
from tests.zero.pair import STAGES, Pair, close, for_each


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


def test_shards_of_the_gradient():
    on_ranks(for_each, 2, shards_of_the_gradient, [(stage,) for stage in (0, *STAGES)])
