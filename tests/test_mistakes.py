"""A mistake ends quickly in a few plain lines. A bug in the user's code keeps its traceback."""

import subprocess
import sys

import pytest

from tests.harness import ROOT, curve, isotrain, summary
from tests.toys import TINY, toy

MISTAKES = {
    "optimizer=adamww": "Did you mean 'adamw'?",
    "model=gtp": "There is no model option 'gtp'. Did you mean 'gpt'?",
    "data=txet data.seq_len=8": "Did you mean 'text'?",
    "optimiser=sgd": "Did you mean 'optimizer'?",
    "trainer.max_step=5": "Did you mean 'trainer.max_steps'?",
    "+trainer.max_step=5": "Did you mean 'trainer.max_steps'?",
    "+optimizer.weight_decya=0.1": "Did you mean 'weight_decay'?",
    "+model.layer=2": "Did you mean 'layers'?",
    "model._target_=isotrain.models.Supervized": "isotrain.models has no 'Supervized'",
    "model._target_=nowhere.Net": "there is no module 'nowhere'",
    "model.layers=two": "model.layers must be a whole number",
    "optimizer.lr=-1": "Invalid learning rate",
    "optimizer.lr=fast": "optimizer.lr must be a number",
    "~optimizer +optimizer._target_=torch.optim.LBFGS": "LBFGS re-evaluates a closure",
    "trainer.epochs=2 checkpoint.every=${trainer.max_steps}": "not the run's length",
    "precision=bf61": "Did you mean 'bf16'?",
    "precision=bf16_weights": "needs sharding=zero or fsdp",
    "num_processes=0": "num_processes must be auto or a whole number, 1 or more, not 0",
    "device=cuda num_processes=999": "needs 999 GPU(s)",
    "data.path=missing.txt": "missing.txt",
    "data.path=empty.txt": "empty",
    "data.path=short.txt": "short.txt",
    "trainer.batch_size=0": "trainer.batch_size must be a whole number, 1 or more",
    "sharding=zero sharding.stage=4": "sharding.stage must be 1 or 2 or 3",
    "sharding=zero sharding.chunk_size=big": "a size such as 16MiB",
    "sharding=fsdp optimizer=adafactor": "Use sharding=zero sharding.stage=3",
    "scheduler.warmup_steps=9 trainer.max_steps=5": "longer than the run",
    "run_dir=short.txt/run": "cannot be written",
    "run_dir=.": "holds other files",
    "init_from=nothing": "does not exist",
    "lr_scaling=linear": "needs lr_base_batch_size",
    "checkpoint.monitor=café": "quote it: \"checkpoint.monitor='café'\"",
    "seed=1,2": "Add -m",
    "seed": "key=value",
    "-m seed=1,2 run_dir=shared": "cannot share one run_dir",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_and_leaves_nothing_behind(mistake, tmp_path):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("too short")
    output = isotrain(ROOT / "train.py", *mistake.split(), cwd=tmp_path, code=1)
    assert MISTAKES[mistake] in output
    assert len(output.splitlines()) < 5
    assert "Traceback" not in output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty.txt", "short.txt"]


@pytest.mark.parametrize("arguments", ["--help", "--cfg job", "num_processes=0", "optimizer=x"])
def test_help_and_schema_mistakes_do_not_import_torch(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", *arguments.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "hydra" in imported
    assert "torch" not in imported
    assert ("max_steps: 300" in done.stdout) == arguments.startswith("--")


def test_a_lazy_layer_is_named():
    assert "head.weight is lazy" in isotrain("train", *toy("Lazy"), code=1)


def test_a_corrected_run_can_take_the_folder_of_one_that_never_began(tmp_path):
    output = isotrain("train", *TINY, "model.heads=3", f"run_dir={tmp_path}", code=1)
    assert "model.width=16 must be a multiple" in output
    isotrain("train", *TINY, f"run_dir={tmp_path}")
    assert summary(tmp_path)["status"] == "finished"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", 'KeyError: "a bug of the user\'s"'),
        ("kill", "Rank 1 was killed by SIGKILL"),
        ("allocate", "Rank 1 ran out of memory"),
        ("diverge", "The loss is nan at update 3."),
        ("overflow", "The gradient is not finite at update 3."),
        ("bare", "Faulty.forward returned a Tensor, not a dict of sums"),
    ],
)
@pytest.mark.slow
def test_a_failing_worker_ends_the_run_with_its_own_error_once(fault, message, tmp_path):
    overrides = [*toy("Faulty", fault=fault), "sharding=zero", f"run_dir={tmp_path}"]
    overrides += ["max_restarts=0"]
    output = isotrain("train", *overrides, "device=cpu", code=1)
    assert output.count(message) == 1
    assert output.count("Traceback") == (fault == "raise")
    assert ("toys.py" in output) == (fault == "raise")
    assert summary(tmp_path)["status"] == "failed"
    assert list(curve(tmp_path, "train/loss")) == [1, 2]


def test_ranks_in_different_blocks_are_told_which_under_fsdp():
    output = isotrain("train", *toy("SkipsBlocks"), "device=cpu", "sharding=fsdp", code=1)
    assert "blocks.0" in output
    assert "blocks.1" in output
    assert "Traceback" not in output
