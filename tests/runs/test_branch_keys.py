"""A branch does what it prints: each key of the experiment changes its result, or is refused."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from isotrain.config import flatten
from isotrain.config.compose import compose
from isotrain.runs.resume import is_experiment
from tests.harness import Command, curve, isotrain, summary
from tests.toys import Net, Points, toy

HERE = "tests.runs.test_branch_keys"


class Model(Net):
    def __init__(self, dropout):
        super().__init__(dropout)
        self.bias = nn.Parameter(torch.ones(2, 2))

    def predict(self, x):
        return super().predict(x + self.bias.flatten())


class Rows(Points):
    def __init__(self):
        super().__init__()
        self.lengths, self.weights = [1 + row % 7 for row in range(50)], torch.arange(50.0)


class OtherModel(Model):
    def predict(self, x):
        return 2 * super().predict(x)


class OtherRows(Rows):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"y": torch.zeros(())}


def skipping_loop(trainer):
    for step, batch in trainer.batches():
        metrics = trainer.backward(batch)
        trainer.zero_grad() if step == trainer.config.project.skip else trainer.step()
        trainer.report(metrics)


PARENT = [*toy(dropout=0.2), f"model._target_={HERE}.Model", f"data._target_={HERE}.Rows"]
PARENT += ["optimizer=adamw", "scheduler.warmup_ratio=0.1", "trainer.sampling=uniform"]
PARENT += [f"loop={HERE}.skipping_loop", "+project.skip=4", "trainer.ema_decay=0.9", "device=cpu"]
PARENT += ["lr_scaling=linear", "lr_base_batch_size=1", "checkpoint.keep_every=2"]
CHANGES = {
    "seed": "1",
    "precision": "bf16",
    "loop": "isotrain.trainer.train",
    "project.skip": "5",
    "init_from": "{parent}",
    "init_skip": "[head] init_from={parent}",
    "init_rename": "{{a:b}} init_from={parent}",
    "param_groups": "[{{match:head,eps:1.0}}]",
    "lr_scaling": "sqrt",
    "lr_base_batch_size": "2",
    "model._target_": f"{HERE}.OtherModel",
    "model.dropout": "0.5",
    "data._target_": f"{HERE}.OtherRows",
    "optimizer._target_": "torch.optim.Adam",
    "optimizer.lr": "0.001",
    "optimizer.weight_decay": "0.5",
    "optimizer.betas": "[0.5,0.5]",
    "optimizer.eps": "0.1",
    "scheduler._target_": "isotrain.optim.schedules.linear",
    "scheduler.warmup_steps": "5",
    "scheduler.warmup_ratio": "0.9",
    "scheduler.min_lr_ratio": "0.9",
    "trainer.max_steps": "5",
    "trainer.batch_size": "7 lr_scaling=none",
    "trainer.clip_grad_norm": "0.001",
    "trainer.ema_decay": "0.1",
    "trainer.ema_warmup": "false",
    "trainer.patience": "1 trainer.eval_every=1 checkpoint.mode=max",
    "trainer.drop_last": "true",
    "trainer.sampling": "weighted",
    "trainer.sort_by_length": "false",
    "trainer.kinds_by_shape": "true",
    "trainer.skip_batches": "3",
    "trainer.skip_samples": "{{a:1}}",
    "trainer.phases": "[{{name:all,match:'*'}}]",
    "trainer.overfit": "true",
    "trainer.smoke_test": "true",
    # Other ways to write the length and the batch.
    "trainer.epochs": "1",
    "trainer.max_tokens": "100",
    "trainer.batch_size_per_process": "5",
}
REFUSED = ("optimizer._target_", "trainer.phases", "trainer.smoke_test", "trainer.max_tokens")
ONLY_ROUNDING = {"exact", "tf32", "optimizer.fused"}


def result(run):
    weights = load_file(run / "model.safetensors")
    return torch.cat([weights[name].float().flatten() for name in sorted(weights)])


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    run = tmp_path_factory.mktemp("parent")
    isotrain("train", *PARENT, f"run_dir={run}")
    return run


def test_every_key_of_the_experiment_has_a_case():
    config = compose(PARENT)
    keys = {key for key in flatten(config.plain()) if is_experiment(key, config)}
    assert keys - CHANGES.keys() == ONLY_ROUNDING


def test_with_no_change_the_result_is_the_parents_and_the_command_outlives_it(parent, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "parent")
    command = ["branch", copy, "--checkpoint=2", "exact=true", f"run_dir={tmp_path}/branch"]
    assert "Warning" not in isotrain(*command, "trainer.pause_at=3")
    shutil.rmtree(copy)
    assert "exact" in isotrain(*command[:3], command[4], code=1)
    isotrain(*command)
    torch.testing.assert_close(result(tmp_path / "branch"), result(parent))


@pytest.mark.slow
@pytest.mark.xdist_group("branch keys")
@pytest.mark.parametrize("key", CHANGES)
def test_a_changed_key_gives_another_result_or_a_refusal(key, parent, tmp_path):
    overrides = f"{key}={CHANGES[key]}".format(parent=parent).split()
    done = Command("branch", parent, "--checkpoint=2", *overrides, f"run_dir={tmp_path}").wait()
    if done.code:
        assert "Error: " in done.output and "Traceback" not in done.output
        assert key.startswith(("init_", "trainer.skip_")) or key in REFUSED, done.output
    else:
        assert not torch.allclose(result(tmp_path), result(parent), atol=1e-6)


@pytest.mark.slow
def test_the_length_and_the_warm_up_are_derived_anew(tmp_path):
    train = ["train", *toy(), "+data.val_fraction=0", "trainer.batch_size=10", "trainer.epochs=2"]
    isotrain(*train, "checkpoint.keep_every=5", "device=cpu", "run_dir=a", cwd=tmp_path)
    half = ["--checkpoint=5", "--skip=1", "trainer.batch_size=5", "trainer.pause_at=6"]
    isotrain("branch", "a", *half, "run_dir=b", cwd=tmp_path)
    isotrain("branch", "b", "run_dir=c", "trainer.epochs=3", cwd=tmp_path)
    assert summary(tmp_path / "c")["step"] == 5 + 2 * 10
    isotrain(
        "branch", "a", "--checkpoint=0", "scheduler.warmup_ratio=0.9", "run_dir=d", cwd=tmp_path
    )
    assert curve(tmp_path / "d", "lr")[1] == pytest.approx(0.05 / 9)
