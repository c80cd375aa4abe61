import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.lives import (
    TRAIN,
    assert_bit_for_bit,
    layout,
    saved_steps,
    snapshot,
    stop_after,
)
from tests.harness import assert_same_curves, curve, isotrain, summary
from tests.steering.models import steered

MILESTONES = ["checkpoint.every=100", "checkpoint.keep=1", "checkpoint.keep_every=2"]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    run = tmp_path_factory.mktemp("parent")
    isotrain(*TRAIN, *MILESTONES, "exact=true", "scheduler=constant", f"run_dir={run}")
    before = snapshot(run)
    yield run
    assert snapshot(run) == before


def test_with_no_change_it_repeats_the_parent_on_any_layout_and_after_a_stop(parent, tmp_path):
    assert saved_steps(parent) == [2, 4, 6]
    command = ["branch", parent, "--checkpoint=2", f"run_dir={tmp_path}"]
    stop_after(3, *command, *layout("zero3", 2))
    assert "resuming after update 3" in isotrain(*command)
    assert_bit_for_bit(tmp_path, parent)
    made, facts = summary(tmp_path)["parent"], summary(parent)
    assert (made["id"], made["step"], made["changed"]) == (facts["id"], 2, [])
    assert summary(tmp_path)["id"] != facts["id"]
    assert "holds another run" in isotrain(*command, "--skip=1", code=1)


def test_a_cool_down_equals_a_run_that_was_planned_so(parent, tmp_path):
    wsd = ["scheduler=wsd", "scheduler.decay_steps=3", "trainer.max_steps=7"]
    isotrain("branch", parent, "--checkpoint=4", *wsd, f"run_dir={tmp_path}/branch")
    isotrain(*TRAIN, *wsd, "exact=true", f"run_dir={tmp_path}/planned")
    assert curve(tmp_path / "branch", "lr")[7] < curve(parent, "lr")[6]
    assert_bit_for_bit(tmp_path / "branch", tmp_path / "planned")


@pytest.mark.slow
def test_mistakes_leave_nothing_or_can_be_corrected(parent, tmp_path):
    command = ["branch", parent, "--checkpoint=4", f"run_dir={tmp_path}/new"]
    assert "Raise trainer.max_steps" in isotrain(*command, "trainer.max_steps=4", code=1)
    assert "init_from=" in isotrain(*command, "optimizer=sgd", code=1)
    assert "outside it" in isotrain("branch", parent, f"run_dir={parent}/in", code=1)
    assert not any(tmp_path.iterdir())
    assert "do not fit" in isotrain(*command, "model.width=32", code=1)
    isotrain(*command, "optimizer.eps=1e3", "optimizer.weight_decay=0", "trainer.ema_decay=null")
    stored = load_file(parent / "checkpoints/step-00000004/rank-00000.safetensors")
    final = load_file(tmp_path / "new/model.safetensors")  # so large an epsilon stops all steps
    assert torch.allclose(final["norm.weight"], stored["model/norm.weight"], atol=1e-6)


@pytest.mark.slow
def test_the_place_in_the_data(tmp_path):
    """With no learning, an update's loss tells which samples it had."""
    still = steered("Scripted", "optimizer.lr=0", "trainer.batch_size=4", "checkpoint.keep_every=2")
    isotrain("train", *still, "trainer.max_steps=10", f"run_dir={tmp_path}/a")
    losses = curve(tmp_path / "a", "train/loss")
    branch = ["branch", tmp_path / "a", "--checkpoint=2", "trainer.max_steps=4"]
    isotrain(*branch, "--skip=3", "trainer.ema_decay=0.5", f"run_dir={tmp_path}/b")
    assert list(curve(tmp_path / "b", "train/loss").values()) == [losses[n] for n in (1, 2, 6, 7)]
    assert summary(tmp_path / "b")["val/loss"] == summary(tmp_path / "a")["val/loss"]
    doubled = ["trainer.batch_size=8", "trainer.max_steps=5", f"run_dir={tmp_path}/c"]
    isotrain("branch", tmp_path / "b", "--skip=1", *doubled[1:-1], f"run_dir={tmp_path}/d")
    assert curve(tmp_path / "d", "train/loss")[5] == losses[9]
    isotrain(*branch, *doubled)
    assert curve(tmp_path / "c", "train/loss")[3] == pytest.approx((losses[3] + losses[4]) / 2)


@pytest.mark.slow
def test_other_text_keeps_the_parents_alphabet(tmp_path):
    (tmp_path / "a.txt").write_text("abcdefgh " * 300)
    (tmp_path / "b.txt").write_text("hgfe " * 500)
    (tmp_path / "c.txt").write_text("ijklmnop " * 300)
    text = [*TRAIN, "data.tokenizer=characters", "data.val_fraction=0.1"]
    isotrain(*text, f"data.path={tmp_path}/a.txt", f"run_dir={tmp_path}/a")
    branch = ["branch", tmp_path / "a", f"data.path={tmp_path}/b.txt", "trainer.max_steps=9"]
    isotrain(*branch, f"run_dir={tmp_path}/b")
    isotrain(*branch, *layout("fsdp", 2), "trainer.micro_batch_size=3", f"run_dir={tmp_path}/b2")
    assert_same_curves(tmp_path / "b2", tmp_path / "b")
    assert summary(tmp_path / "b")["best_step"] == 9 and saved_steps(tmp_path / "b") == [8, 9]
