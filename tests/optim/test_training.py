"""Optimizers, schedules and recipes, through the real command."""

import pytest
import torch
from safetensors.torch import load_file
from torch.optim.lr_scheduler import OneCycleLR

from tests.harness import assert_same_curves, curve, isotrain, summary
from tests.optim.options import OPTIMIZERS, option, trace
from tests.toys import TINY

ZERO_3 = ["sharding=zero", "sharding.stage=3", "num_processes=3"]
ZERO_2 = ["sharding=zero", "sharding.stage=2", "num_processes=2"]
FSDP = ["sharding=fsdp", "num_processes=2"]
LAYOUTS = {"adamw": [FSDP], "adam": [ZERO_3], "sgd": [ZERO_2], "muon": [ZERO_2, ZERO_3]}
LAYOUTS |= {"adafactor": [ZERO_3], "adamw_8bit": [ZERO_3], "adam_8bit": [ZERO_2]}
RULES = "param_groups=[{match:'*.key.*',freeze:true},{match:head,lr:0.02}]"


def train(run_dir, *overrides):
    isotrain("train", *TINY, *overrides, f"run_dir={run_dir}")
    return run_dir


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_layout_does_not_change_the_curve(name, tmp_path):
    # one_cycle moves the momentum too, which has to reach the optimizer inside ZeRO.
    experiment = [f"optimizer={name}", "scheduler=one_cycle", "optimizer.weight_decay=0.01", RULES]
    if name.endswith("8bit"):
        pytest.importorskip("bitsandbytes")
        experiment.append("optimizer.min_8bit_size=256")
    reference = train(tmp_path / "one", *experiment)
    losses = curve(reference, "train/loss")
    assert losses[6] < losses[1] - 0.1
    for index, layout in enumerate(LAYOUTS[name]):
        assert_same_curves(train(tmp_path / str(index), *experiment, *layout), reference)


def test_a_torch_scheduler_by_target(tmp_path):
    node = "+scheduler={_target_:torch.optim.lr_scheduler.OneCycleLR,max_lr:0.01}"
    run = train(tmp_path / "run", "~scheduler", node, *ZERO_3)
    plain = OneCycleLR(option("optimizer", "adamw")([torch.zeros(1)]), 0.01, total_steps=6)
    assert list(curve(run, "lr").values()) == [lr for lr, _ in trace(plain, 6)]


def test_the_shakespeare_recipe_keeps_to_its_size(tmp_path):
    text = tmp_path / "input.txt"
    text.write_text("".join(map(chr, range(48, 48 + 65))) * 20)
    recipe = ["experiment=shakespeare", f"data.path={text}", "trainer.max_steps=2", "logger=none"]
    output = isotrain("train", *recipe, f"run_dir={tmp_path / 'run'}")
    assert "No text is sampled" in output  # this alphabet has no line break to begin with
    assert summary(tmp_path / "run")["parameters"] <= 850_000
    assert load_file(tmp_path / "run" / "model.safetensors")["head.weight"].shape == (65, 128)
