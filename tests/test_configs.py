"""Every file under conf/ composes and names real arguments."""

import re

import pytest
import yaml

from isotrain import build
from isotrain.config.compose import CONF, compose
from isotrain.config.saved import apply_overrides
from isotrain.config.schema import GROUPS
from isotrain.errors import UserError

OPTIONS = sorted(
    f"{path.parent.name}={path.stem}" for g in GROUPS for path in CONF.glob(f"{g}/*.yaml")
)


def test_no_folder_of_options_is_overlooked():
    assert {path.name for path in CONF.iterdir() if path.is_dir()} - {"sweep"} == set(GROUPS)


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_composes_and_fits_its_constructors(option):
    config = compose([option])
    group, name = option.split("=")
    assert config.choices[group] == name
    if name != "auto":  # which stands for the other options
        config.scheduler["warmup_steps"] = 1
        build.check_spelling(config)


@pytest.mark.parametrize("file", sorted(CONF.rglob("*.yaml")), ids=lambda file: file.name)
def test_no_comment_only_repeats_its_key(file):
    for key, comment in re.findall(r"^ *(\w+):[^#\n]*# (.*)", file.read_text(), re.M):
        assert set(re.findall(r"\w+", comment)) - {"the", "a", "none", *key.split("_")}, key


@pytest.mark.parametrize("recipe", [o for o in OPTIONS if o.startswith("experiment=")])
def test_another_optimizer_or_schedule_leaves_no_stale_key(recipe):
    swaps = ["optimizer=sgd", "scheduler=constant"]
    for config in (compose([recipe, *swaps]), apply_overrides(compose([recipe]), swaps)):
        assert config.optimizer == compose(swaps).optimizer
        assert config.scheduler.keys() == compose(swaps).scheduler.keys()


def test_a_config_dir_adds_options(tmp_path):
    (tmp_path / "optimizer").mkdir()
    node = {"_target_": "torch.optim.RMSprop", "lr": 0.01}
    (tmp_path / "optimizer/rmsprop.yaml").write_text(yaml.safe_dump(node))
    assert compose(["optimizer=rmsprop"], str(tmp_path)).optimizer == node


def test_a_saved_config_takes_known_keys_only():
    saved = compose(["sharding=zero"])
    assert apply_overrides(saved, ["sharding.stage=3", "sharding=zero"]).sharding.stage == 3
    with pytest.raises(UserError, match=r"Did you mean 'sharding\.stage'"):
        apply_overrides(saved, ["sharding.stag=3"])
