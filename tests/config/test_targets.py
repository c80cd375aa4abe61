import hydra
import pytest
import torch

from isotrain import build
from isotrain.config import targets
from isotrain.config.compose import compose
from isotrain.errors import UserError

HERE = "tests.config.test_targets"
INFO = {"num_classes": 3, "channels": 1}


def backbone(num_classes=1000, channels=3):
    return num_classes, channels


def head(inner, num_classes):
    return inner, num_classes


def node(**inner):
    return {"_target_": f"{HERE}.head", "inner": {"_target_": f"{HERE}.backbone", **inner}}


@pytest.mark.parametrize(
    ("keys", "expected", "filled"),
    [
        ({}, (3, 1), ["num_classes", "channels"]),
        ({"_info_": False}, (1000, 3), []),
        ({"_info_": False, "num_classes": None}, (None, 3), []),
        ({"_info_": ["channels"]}, (1000, 1), ["channels"]),
    ],
)
def test_a_nested_node_may_refuse_the_datas_info(keys, expected, filled):
    targets.check(node(**keys), "model", injected=INFO)
    assert targets.instantiate(node(**keys), "model", **INFO) == (expected, 3)
    names = ["model.num_classes", *(f"model.inner.{name}" for name in filled)]
    assert list(targets.filled_in(node(**keys), "model", INFO)) == names


def test_mistakes_in_the_refusal():
    with pytest.raises(UserError, match="Did you mean 'channels'"):
        targets.check(node(_info_=["chanels"]), "model", injected=INFO)
    with pytest.raises(UserError, match="needs 'num_classes'"):
        targets.check(node() | {"_info_": False}, "model", injected=INFO)


@pytest.mark.parametrize("convert", ["none", "all"])
def test_recursive_false_does_what_hydra_does(convert):
    lazy = node(channels=5, unknown=1) | {"_recursive_": False, "_convert_": convert}
    targets.check(lazy, "model", injected=INFO)
    ours, _ = targets.instantiate(lazy, "model", **INFO)
    theirs, _ = hydra.utils.instantiate(lazy, num_classes=3)
    assert ours == theirs and type(ours) is type(theirs)
    assert targets.instantiate(node() | {"_recursive_": True}, "model", **INFO) == ((3, 1), 3)


def test_a_partial_scheduler_gets_its_optimizer_and_length():
    cosine = "+scheduler._target_=torch.optim.lr_scheduler.CosineAnnealingLR"
    config = compose(["~scheduler", cosine, "+scheduler._partial_=true"])
    optimizer = torch.optim.SGD([torch.zeros(1)])
    scheduler = build.scheduler(config, optimizer)
    assert (scheduler.optimizer, scheduler.T_max) == (optimizer, 300)
