"""The path that GPUs take. Its collectives also run on gloo, so a CPU checks all but the device."""

import itertools
import os
import subprocess
import sys

import pytest
import torch

from isotrain.zero import peers
from isotrain.zero.plan import ChunkSpec
from tests.cases import cases_on_ranks
from tests.harness import ROOT, needs_gpu, needs_gpus, on_ranks
from tests.zero.awkward import MODELS, Plain
from tests.zero.pair import STAGES, Pair
from tests.zero.rehearsal import as_on_gpus
from tests.zero.test_models import train
from tests.zero.test_paths import Routed
from tests.zero.test_precision import under_autocast, with_masters
from tests.zero.test_scale import sums_are_in_fp32

SOME = ["Tied", "Experts", "OddShapesAndStrides", "MixedDtypes", "FewerElementsThanRanks"]


def on_native_collectives(name, stage):
    with as_on_gpus():
        pair = Pair(MODELS[name], stage=stage)
        assert pair.zero.plan.backend == "nccl" and pair.zero.plan.wasted_bytes
        train(pair)


test_native_collectives_on_gloo = cases_on_ranks(
    3, on_native_collectives, list(zip(SOME, [1, 3, 3, 2, 3], strict=True))
)


def reading_early():
    with as_on_gpus():
        flat, spec = torch.ones(4), ChunkSpec(0, (), (0, 2, 4), torch.float, None, True)
        ranks = peers.Peers(None, flat.device)
        transfer = ranks.gather(flat, flat[2 * ranks.rank :][:2], spec)
        assert flat.isnan().sum() == 2
        transfer.works[0].wait()
        assert flat.tolist() == [1] * 4


def test_the_rehearsal_poisons_what_has_not_arrived():
    on_ranks(reading_early, 2)


@pytest.mark.slow
@pytest.mark.parametrize("half", [0, 1])
def test_this_whole_folder_with_nccls_collectives(half):
    files = sorted(ROOT.glob("tests/zero/test_*.py"))[half::2]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", *files]
    subprocess.run(
        command, cwd=ROOT, env=os.environ | {"REHEARSE_NCCL": "1"}, check=True, timeout=900
    )


def on_gpus(stage):
    torch.backends.cudnn.allow_tf32 = False
    for name, whole in itertools.product(MODELS, (False, True)):
        train(Pair(MODELS[name], on="cuda", stage=stage, elementwise=not whole))
    for path in ("layer drop", "shuffled"):
        train(Pair(lambda path=path: Routed(path), on="cuda", stage=stage, overlap=True))
    sums_are_in_fp32(stage, "cuda")
    under_autocast(stage, torch.bfloat16, "cuda")
    with_masters(stage, "param_dtype", "cuda")
    pair = Pair(Plain, torch.optim.AdamW, on="cuda", stage=stage, offload=True)
    train(pair)
    assert all(
        p.is_pinned() and not state["exp_avg"].is_pinned() for p, state in pair.zero.state.items()
    )


test_one_gpu = needs_gpu(
    cases_on_ranks(1, on_gpus, [(stage,) for stage in STAGES], backend="nccl", timeout=600)
)


test_two_gpus = needs_gpus(
    cases_on_ranks(2, on_gpus, [(stage,) for stage in STAGES], backend="nccl", timeout=600)
)
