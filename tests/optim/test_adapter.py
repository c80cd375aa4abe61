import warnings
from functools import partial

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.optim import lr_scheduler

from isotrain.errors import UserError
from isotrain.optim import prepare_schedule
from tests.harness import on_ranks
from tests.optim.options import SCHEDULES, schedule, setting, trace

UPDATES = 10
CASES = {name: partial(schedule, name, total_steps=UPDATES, warmup_steps=3) for name in SCHEDULES}
CASES |= {
    "OneCycleLR": partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=UPDATES),
    "ExponentialLR": partial(lr_scheduler.ExponentialLR, gamma=0.8),
    "StepLR": partial(lr_scheduler.StepLR, step_size=4),
    "CyclicLR": partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=2),
}


def sgd():
    return torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1, momentum=0.9)


def accelerate_loop(make, accumulation=1, split_batches=False, overflow_at=None, resume_at=0):
    """The loop of Accelerate's own tutorial. Returns each update's setting."""
    loading = DataLoaderConfiguration(split_batches=split_batches)
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=accumulation, dataloader_config=loading
    )
    if overflow_at is not None:  # Accelerate makes a scaler only on a GPU
        accelerator.scaler = torch.amp.GradScaler("cpu")
    optimizer = sgd()
    (weight,) = optimizer.param_groups[0]["params"]
    prepared = prepare_schedule(accelerator, make(optimizer))
    optimizer = accelerator.prepare(optimizer)
    prepared.replay(resume_at)
    settings = []
    for update in range(resume_at, UPDATES):
        for _ in range(accumulation):
            with accelerator.accumulate():
                accelerator.backward(weight.sum() * (torch.inf if update == overflow_at else 1))
                if accelerator.sync_gradients:
                    settings.append(setting(optimizer))
                optimizer.step()
                prepared.step()
                optimizer.zero_grad()
        assert optimizer.step_was_skipped == (update == overflow_at)
    assert prepared.updates == UPDATES
    return settings


def check_every_loop(world_size):
    assert Accelerator(cpu=True).num_processes == world_size
    for name, make in CASES.items():
        plain = trace(make(sgd()), UPDATES)
        assert accelerate_loop(make) == plain, name
        assert accelerate_loop(make, accumulation=2) == plain, name
        assert accelerate_loop(make, accumulation=3, split_batches=True) == plain, name
        assert accelerate_loop(make, accumulation=2, overflow_at=4) == plain, name
        assert accelerate_loop(make, accumulation=2, resume_at=5) == plain[5:], name

    accelerator = Accelerator(cpu=True)
    with pytest.raises(UserError, match="scheduler=plateau has its rule"):
        prepare_schedule(accelerator, lr_scheduler.ReduceLROnPlateau(sgd()))
    with pytest.raises(UserError, match="leave it out of prepare"):
        prepare_schedule(accelerator, accelerator.prepare(CASES["StepLR"](sgd())))
    prepared = prepare_schedule(accelerator, CASES["StepLR"](sgd()))
    with warnings.catch_warnings(action="error"):
        prepared.replay(3)
    with pytest.raises(ValueError, match="from update 3 to 2"):
        prepared.replay(2)


@pytest.mark.parametrize("world_size", [1, 3])
def test_rates_and_momentum_are_those_of_a_plain_loop(world_size, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(world_size))  # tells Accelerate: one machine
    on_ranks(check_every_loop, world_size, world_size)
