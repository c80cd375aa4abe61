"""Any optimizer, as an instance or a class, takes the steps that it takes without sharding."""

import copy
import inspect
import itertools
from functools import partial

import pytest
import torch.distributed as dist
from torch import optim

from isotrain.zero import ZeroError, ZeroOptimizer, is_elementwise
from tests.cases import FOLDER, cases_on_ranks
from tests.zero.awkward import MODELS, Plain
from tests.zero.pair import STAGES, Pair, close


class Normalised(optim.SGD):
    """A subclass of an element-wise optimizer that needs whole tensors."""

    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    p.grad /= p.grad.norm() + 1e-3
        super().step()


class HomeMade(optim.Optimizer):
    elementwise = True

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p]["anchor"] = p.detach().clone()

    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    pull = p.data - self.state[p]["anchor"]
                    p.data = p.data - group["lr"] * (p.grad + pull)


class Hoarder(optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.mine = [p for group in self.param_groups for p in group["params"]]


def groups(params):
    params = list(params)
    return [
        {"params": [p for p in params[1:] if p.dim() > 1]},
        {"params": [p for p in params[1:] if p.dim() <= 1], "lr": 3e-3},
        {"params": params[:1], "lr": 2e-2},  # with whole tensors, empty on all ranks but one
    ]


def matches_plain_torch(cls, arguments, stage, as_class):
    pair = Pair(MODELS["SometimesUsed"], lambda p: cls(groups(p), 1e-2, **arguments), stage=stage)
    if as_class:
        params = groups(pair.model.parameters())
        pair.zero = ZeroOptimizer(pair.model, cls, params=params, lr=1e-2, stage=stage, **arguments)
    for _ in range(3):
        pair.update()
    pair.check()


def optimizer_cases():
    classes = [cls for cls in vars(optim).values() if inspect.isclass(cls)]
    special = {optim.Optimizer, optim.LBFGS, optim.SparseAdam, optim.Muon}
    settings = [(cls, {}) for cls in [*classes, Normalised, HomeMade] if cls not in special]
    settings += [(c, {"fused": True}) for c in (optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad)]
    settings += [(optim.Adam, {"amsgrad": True, "foreach": True})]
    settings += [(optim.Adagrad, {"initial_accumulator_value": 0.5})] * 2 + [(HomeMade, {})]
    return [(*setting, STAGES[i % 3], i % 2) for i, setting in enumerate(settings)]


test_every_torch_optimizer_and_some_others = cases_on_ranks(
    3, matches_plain_torch, optimizer_cases()
)


def muon(stage):
    # Muon amplifies rounding, so the ranks share a batch, which two of them average exactly.
    pair = Pair(Plain, lambda params: optim.Muon([p for p in params if p.dim() == 2]), stage=stage)
    for model in (pair.model, pair.plain):
        model(*pair.batch(0)).backward()
    pair.step()
    pair.check()


def scheduled(stage):
    schedule = partial(optim.lr_scheduler.OneCycleLR, max_lr=[0.1, 0.2, 0.3], total_steps=6)
    early = []

    def build(params):
        optimizer = optim.SGD(groups(params), lr=0.1, momentum=0.9)
        early.append(schedule(optimizer))
        return optimizer

    for attached_before in (True, False):
        pair = Pair(Plain, build, stage=stage)
        schedulers = [early[-2], early[-1] if attached_before else schedule(pair.zero)]
        for _ in range(3):
            pair.update()
            pair.zero.load_state_dict(pair.zero.state_dict())  # which replaces the groups
            for scheduler in schedulers:
                scheduler.step()
        pair.check()


def wrapped_after_some_steps(stage):
    pair = Pair(Plain, optim.Adam)
    pair.update()
    pair.model = copy.deepcopy(pair.plain)
    optimizer = optim.Adam(pair.model.named_parameters())
    optimizer.load_state_dict(copy.deepcopy(pair.reference.state_dict()))
    pair.zero = ZeroOptimizer(pair.model, optimizer, stage=stage)
    pair.update()
    pair.check()


def resumed_from_state_dicts(stage):
    pair, fresh = (Pair(Plain, optim.AdamW, stage=stage, offload=True) for _ in range(2))
    pair.update()
    state = copy.deepcopy(pair.zero.state_dict())
    fresh.zero.load_state_dict(state)
    fresh.model.load_state_dict(pair.model.state_dict())
    pair.model, pair.zero = fresh.model, fresh.zero
    pair.update()
    pair.check()
    states = [None, None]
    dist.all_gather_object(states, state)
    with pytest.raises(ZeroError, match="another rank"):
        pair.zero.load_state_dict(states[1 - pair.rank])


def resumed_on_another_layout(stage, folder):
    pair = Pair(MODELS["Frozen"], optim.AdamW, stage=stage)
    fresh = Pair(MODELS["Frozen"], optim.AdamW, stage=stage % 3 + 1, elementwise=False)
    pair.update()
    pair.zero.save(folder, update=1)
    assert fresh.zero.load(folder) == {"update": 1}
    pair.model, pair.zero = fresh.model, fresh.zero
    pair.update()
    pair.check()


def options_and_state(stage, folder):
    muon(stage)
    scheduled(stage)
    wrapped_after_some_steps(stage)
    resumed_from_state_dicts(stage)
    resumed_on_another_layout(stage, f"{folder}/saved")


test_schedules_and_state = cases_on_ranks(2, options_and_state, itertools.product(STAGES, [FOLDER]))


def test_a_closure_that_is_called_once():
    pair = Pair(Plain)

    def closure(model):
        loss = model(*pair.batch(0))
        loss.backward()
        return loss

    close(
        *(
            o.step(partial(closure, m))
            for o, m in [(pair.zero, pair.model), (pair.reference, pair.plain)]
        )
    )
    pair.check()


def test_only_exact_classes_are_elementwise():
    assert is_elementwise(optim.AdamW) and is_elementwise(HomeMade)
    subclass = type("Subclass", (HomeMade,), {})
    assert not any(map(is_elementwise, [Normalised, subclass, optim.Muon, optim.Adafactor]))


def test_an_instance_that_keeps_its_own_list_must_come_as_a_class():
    model = Plain()
    with pytest.raises(ZeroError, match=r"Hoarder\.mine .* Pass the class"):
        ZeroOptimizer(model, Hoarder(model.parameters(), lr=0.1))
    assert len(ZeroOptimizer(model, Hoarder, lr=0.1).inner.mine) == len(list(model.parameters()))
