"""The path that GPUs take. Its collectives also run on gloo, so a CPU checks all but the device."""

import itertools
from unittest import mock

import torch

from isotrain.zero import peers
from tests.harness import needs_gpu, needs_gpus, on_ranks
from tests.zero.awkward import MODELS, Plain
from tests.zero.pair import STAGES, Pair, for_each
from tests.zero.test_models import train
from tests.zero.test_precision import under_autocast, with_masters

SOME = ["Tied", "Experts", "OddShapesAndStrides", "MixedDtypes", "FewerElementsThanRanks"]


def on_native_collectives(name, stage):
    with mock.patch.object(peers, "MESSAGE_DEVICES", ()):
        pair = Pair(MODELS[name], stage=stage)
    assert pair.zero.plan.backend == "nccl" and pair.zero.plan.wasted_bytes
    train(pair)


def test_native_collectives_on_gloo():
    on_ranks(for_each, 3, on_native_collectives, list(zip(SOME, [1, 3, 3, 2, 3], strict=True)))


def on_gpus(stage):
    torch.backends.cudnn.allow_tf32 = False
    for name, whole in itertools.product(MODELS, (False, True)):
        train(Pair(MODELS[name], on="cuda", stage=stage, elementwise=not whole))
    under_autocast(stage, torch.bfloat16, "cuda")
    with_masters(stage, "param_dtype", "cuda")
    pair = Pair(Plain, torch.optim.AdamW, on="cuda", stage=stage, offload=True)
    train(pair)
    assert all(
        p.is_pinned() and state["exp_avg"].is_pinned() for p, state in pair.zero.state.items()
    )


@needs_gpu
def test_one_gpu():
    on_ranks(for_each, 1, on_gpus, [(stage,) for stage in STAGES], backend="nccl", timeout=600)


@needs_gpus
def test_two_gpus():
    on_ranks(for_each, 2, on_gpus, [(stage,) for stage in STAGES], backend="nccl", timeout=600)
