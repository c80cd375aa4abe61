from itertools import combinations
from math import cos, pi, sqrt

import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR

from isotrain.errors import UserError
from tests.optim.options import SCHEDULES, option, schedule, trace


def optimizer(name="sgd", **options):
    return option("optimizer", name)([torch.zeros(2, 2)], lr=1.0, **options)


def rates(name, updates, **overrides):
    return [lr for lr, _ in trace(schedule(name, optimizer(), updates, **overrides), updates)]


# The height above the floor at update n of 25, after 4 updates of warm-up.
FORMULAS = {
    "constant": lambda n: 1,
    "cosine": lambda n: cos(pi / 2 * (n - 5) / 21) ** 2,
    "linear": lambda n: 1 - (n - 5) / 21,
    "polynomial": lambda n: (1 - (n - 5) / 21) ** 2,
    "wsd": lambda n: 1 if n <= 20 else 1 - (n - 20) / 6,
    "cosine_restarts": lambda n: cos(pi / 2 * ((n - 5) % 7) / 7) ** 2,
    "inverse_sqrt": lambda n: sqrt(4 / n),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_values_follow_the_formula(name):
    expected = [0.25, 0.5, 0.75, 1] + [0.2 + 0.8 * FORMULAS[name](n) for n in range(5, 26)]
    assert rates(name, 25, warmup_steps=4, min_lr_ratio=0.2) == pytest.approx(expected, rel=1e-12)


def test_each_schedules_own_argument():
    assert rates("polynomial", 4, power=0.5) == pytest.approx([1, sqrt(0.75), sqrt(0.5), 0.5])
    assert rates("wsd", 4, decay_ratio=1.0) == [1, 0.75, 0.5, 0.25]
    assert rates("wsd", 4, decay_ratio=0.0) == [1, 1, 1, 1]
    assert rates("cosine_restarts", 4, cycles=2) == pytest.approx([1, 0.55, 1, 0.55])
    assert rates("inverse_sqrt", 32, warmup_steps=2, timescale=10)[-1] == 0.5


@pytest.mark.parametrize("name", ["sgd", "adamw", "muon"])
def test_one_cycle_is_torchs_with_its_momentum(name):
    ours = trace(schedule("one_cycle", optimizer(name), 40), 40)
    theirs = trace(OneCycleLR(optimizer(name), max_lr=1.0, total_steps=40), 40)
    assert ours == [pytest.approx(pair, rel=1e-9) for pair in theirs]


def test_one_cycle_adds_no_momentum():
    for plain, momentum in [(optimizer("adafactor"), None), (optimizer(momentum=0), 0)]:
        assert {m for _, m in trace(schedule("one_cycle", plain, 10), 10)} == {momentum}


@pytest.mark.parametrize("updates", [5, 20, 300])
def test_no_two_defaults_are_alike(updates):
    for one, other in combinations([rates(name, updates) for name in SCHEDULES], 2):
        assert one != pytest.approx(other, abs=0.02)


@pytest.mark.parametrize("name", SCHEDULES)
def test_short_runs_reach_the_peak_and_waste_no_update(name):
    for updates in range(1, 7):
        for warmup in range(updates + 1):
            curve = rates(name, updates, warmup_steps=warmup)
            assert curve[max(warmup - 1, 0)] == pytest.approx(1)
            assert all(0 < rate <= 1 for rate in curve)


@pytest.mark.parametrize("name", SCHEDULES)
def test_groups_keep_their_proportions(name):
    groups = [{"params": [torch.zeros(1)], "lr": lr} for lr in (1.0, 0.25)]
    scheduler = schedule(name, torch.optim.SGD(groups), 10)
    for _ in range(10):
        assert groups[1]["lr"] == groups[0]["lr"] / 4
        trace(scheduler, 1)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("cosine", "min_lr_ratio", 1.5),
        ("linear", "warmup_steps", -1),
        ("polynomial", "power", -1),
        ("wsd", "decay_ratio", 2),
        ("cosine_restarts", "cycles", 0),
        ("inverse_sqrt", "timescale", 0),
        ("one_cycle", "start_lr_ratio", 0),
        ("one_cycle", "base_momentum", 0.99),
    ],
)
def test_bad_values(name, key, value):
    with pytest.raises(UserError, match=f"scheduler.{key} must be"):
        rates(name, 10, **{key: value})
