from functools import partial

import pytest
import torch
from torch import optim

from isotrain.errors import UserError
from isotrain.optim.checks import check_optimizer, splitting_refusal
from isotrain.optim.muon import Muon
from tests.zero.test_wrappers import GlobalNorm, NeedsSquares, each_parameter


class Noisy(optim.SGD):
    def step(self):
        for p in each_parameter(self):
            p.data.add_(torch.randn_like(p))


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        (Noisy, "draws random numbers"),
        (NeedsSquares, "fails a trial"),
        (GlobalNorm, "takes other steps"),
        (optim.LBFGS, "needs it whole"),
    ],
)
def test_what_would_follow_the_layout_is_refused_with_one_that_works(optimizer, reason):
    refusal = splitting_refusal(partial(optimizer), [{"kind": "hidden"}], "cpu")
    assert reason in refusal and refusal.endswith("Use sharding=ddp")


@pytest.mark.parametrize("optimizer", [optim.AdamW, optim.Adafactor, Muon])
def test_the_usual_optimizers_may_be_split(optimizer):
    groups = [{"kind": "hidden"}, {"kind": "vector"}]
    assert splitting_refusal(partial(optimizer), groups, "cpu") is None


def test_a_closure_needs_a_loop_of_ones_own():
    check_optimizer(partial(optim.LBFGS), in_phase=False, own_loop=True)
    with pytest.raises(UserError, match="re-evaluates a closure"):
        check_optimizer(partial(optim.LBFGS), in_phase=False, own_loop=False)
