"""A request is stored as it was asked. A resume reuses what was derived from it."""

import shutil

import pytest
import yaml

from isotrain.config.compose import compose
from isotrain.config.request import deriving, request_of
from isotrain.errors import UserError
from isotrain.runs import resume
from isotrain.runs.folder import RunFolder
from tests.checkpoint.lives import TRAIN, stop_after
from tests.harness import isotrain, summary
from tests.toys import TINY, toy


def test_a_run_stores_both_and_a_longer_one_keeps_its_warm_up(tmp_path):
    asked = ["trainer.epochs=2", "scheduler.warmup_ratio=0.5", "trainer.batch_size_per_process=15"]
    isotrain("train", *toy(), *asked, "device=cpu", f"run_dir={tmp_path}")
    stored = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert stored["trainer"]["epochs"] == 2 and stored["scheduler"]["warmup_steps"] is None
    assert stored["derived"]["scheduler.warmup_steps"] == 3 and summary(tmp_path)["step"] == 6
    isotrain("resume", tmp_path, "trainer.epochs=4", "num_processes=2")
    config = RunFolder(tmp_path).config()
    assert (config.trainer.max_steps, config.trainer.batch_size) == (12, 15)
    assert config.scheduler["warmup_steps"] == 3
    assert RunFolder(tmp_path).request().scheduler["warmup_steps"] is None


def test_what_auto_chose_is_derived_until_an_override_names_it(tmp_path):
    request = compose(["sharding=auto", "optimizer=auto", f"run_dir={tmp_path}"])
    config = request_of(request)
    with deriving(config):
        config.optimizer, config.choices["optimizer"] = compose([]).optimizer, "adamw"
        config.sharding.strategy, config.sharding.stage = "zero", 3
    RunFolder(tmp_path).write_config(config)
    saved = RunFolder(tmp_path).config()
    assert saved == config and resume.reopen(saved, []) == request
    settled = resume.reopen(saved, ["sharding.stage=2", "optimizer.lr=1"])
    assert (settled.sharding.strategy, settled.optimizer["_target_"]) == (
        "zero",
        "torch.optim.AdamW",
    )
    resume.reuse(request, saved)
    assert request.optimizer == config.optimizer and request.sharding.strategy == "auto"


@pytest.mark.parametrize(
    ("overrides", "epochs"),
    [([], 3), (["trainer.max_steps=7"], None), (["trainer.max_steps=7", "trainer.epochs=1"], 1)],
)
def test_the_length_that_was_typed_last_counts(overrides, epochs, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\ntrainer:\n  epochs: 3")
    assert compose(["experiment=mine", *overrides], str(tmp_path)).trainer.epochs == epochs


def test_configs_multiply_and_divide_and_a_branch_follows_them():
    rate = "optimizer.lr='${mul:0.01,${div:64,${model.width}}}'"
    config = compose(["model.width=256", "model.heads='${div:${model.width},64}'", rate])
    assert (config.optimizer["lr"], repr(config.model["heads"])) == (0.0025, "4")
    assert resume.reopen(config, ["model.width=64"], anew=True).optimizer["lr"] == 0.01


def test_another_micro_batch_size_is_refused_only_where_it_decides_the_result():
    saved, config = (compose([f"trainer.micro_batch_size={size}"]) for size in (8, 4))
    assert resume.check_resume(config, saved, [], {"micro_batch_matters": False}) == []
    with pytest.raises(UserError, match="micro_batch_size: 8 -> 4"):
        resume.check_resume(config, saved, [], {"micro_batch_matters": True})


@pytest.mark.slow
def test_a_restart_before_the_first_checkpoint_takes_the_same_weights(tmp_path):
    source, run = tmp_path / "source", tmp_path / "run"
    stop_after(2, *TRAIN, "checkpoint.keep=9", f"run_dir={source}")
    command = [*TRAIN, f"init_from={source}", "optimizer.lr=0", f"run_dir={run}"]
    stop_after(1, *command)
    shutil.rmtree(run / "checkpoints")
    shutil.copytree(run, tmp_path / "copy")
    isotrain("resume", source)
    isotrain(*command)
    assert summary(run)["val/loss"] > summary(source)["val/loss"]
    assert summary(run)["init_from"]["path"].endswith("step-00000002")
    shutil.rmtree(source / "checkpoints/step-00000002")
    assert "changed or gone" in isotrain("resume", tmp_path / "copy", code=1)


@pytest.mark.slow
def test_init_from_and_branches_of_branches_keep_the_alphabet(tmp_path):
    for name, text in {"a": "abcdefgh ", "b": "hgfe ", "c": "ijklmnop "}.items():
        (tmp_path / f"{name}.txt").write_text(text * 300)
    train = ["train", *TINY, "data.tokenizer=characters", "data.val_fraction=0.1", "device=cpu"]
    isotrain(*train, "data.path=a.txt", "run_dir=a", cwd=tmp_path)
    alphabet = (tmp_path / "a/tokenizer/alphabet.json").read_text()
    new = [*train, "init_from=a", "trainer.pause_at=2"]
    assert "init_skip" in isotrain(*new, "data.path=c.txt", "run_dir=c", cwd=tmp_path, code=1)
    isotrain(*new, "data.path=b.txt", "run_dir=b", cwd=tmp_path)
    shutil.rmtree(tmp_path / "a")
    isotrain("branch", "b", "run_dir=d", "trainer.pause_at=3", cwd=tmp_path)
    shutil.rmtree(tmp_path / "b")
    isotrain("branch", "d", "run_dir=e", cwd=tmp_path)
    assert summary(tmp_path / "e")["parent"]["changed"] == []
    assert (tmp_path / "e/tokenizer/alphabet.json").read_text() == alphabet
