import json
import random

import pytest
import torch
from safetensors.torch import load_file

from isotrain.config.direction import known_mode
from isotrain.optim.schedules import Plateau
from tests.checkpoint.lives import assert_bit_for_bit, layout, saved_steps, stop_after, weights
from tests.harness import curve, isotrain, summary
from tests.steering.models import SCORES, steered
from tests.toys import TINY

STEERED = steered(
    "Scripted",
    *("trainer.max_steps=12", "trainer.eval_every=1", "trainer.eval_first=true", "exact=true"),
    *("checkpoint.monitor=val/accuracy", "checkpoint.keep=1", "trainer.patience=5"),
    *("scheduler=plateau", "scheduler.patience=1", "scheduler.warmup_steps=0"),
)


@pytest.mark.slow
def test_the_best_is_kept_the_rate_is_cut_and_the_run_stops_early_across_layouts(tmp_path):
    run, broken = tmp_path / "run", tmp_path / "broken"
    assert "Stopped early" in isotrain("train", *STEERED, f"run_dir={run}")
    assert curve(run, "val/accuracy") == dict(enumerate(SCORES[:8]))
    assert list(curve(run, "lr").values()) == [0.05] * 4 + [0.025] * 2 + [0.0125]
    facts = summary(run)
    assert (facts["status"], facts["step"], facts["best_step"]) == ("finished", 7, 2)
    assert saved_steps(run) == [2, 7] and weights(run)
    best = json.loads(isotrain("eval", run, "--checkpoint=best").splitlines()[-1])
    assert (best["step"], best["val/accuracy"]) == (2, 0.5)
    assert "isotrain branch" in isotrain("train", *STEERED, f"run_dir={run}")

    stop_after(3, "train", *STEERED, *layout("zero2", 2), f"run_dir={broken}")
    assert "patience and" in isotrain("resume", broken, "trainer.eval_every=2", code=1)
    stop_after(5, "resume", broken, *layout("ddp", 1))
    isotrain("resume", broken)
    assert_bit_for_bit(broken, run)
    assert saved_steps(broken) == [2, 7]


def test_a_misspelt_monitor_is_reported_and_may_be_corrected(tmp_path):
    train = ["train", *steered("Scripted"), f"run_dir={tmp_path}"]
    assert "checkpoint.mode=max" in isotrain(*train, "checkpoint.monitor=val/acuracy", code=1)
    assert not (tmp_path / "metrics.jsonl").exists()
    output = isotrain(*train, "checkpoint.monitor=val/acuracy", "checkpoint.mode=max", code=1)
    assert "train/loss, val/loss, val/accuracy. Did you mean 'val/accuracy'?" in output
    assert max(curve(tmp_path, "lr")) == 3
    isotrain(*train, "checkpoint.monitor=val/accuracy", "checkpoint.mode=min")
    assert summary(tmp_path)["best_step"] == 6


def test_a_pause_leaves_no_trace_and_the_first_weights_can_be_the_best(tmp_path):
    common = ["train", *steered("Scripted", "trainer.eval_first=true", "trainer.patience=9")]
    common += ["checkpoint.monitor=val/accuracy", "checkpoint.mode=min"]
    isotrain(*common, f"run_dir={tmp_path}/whole")
    isotrain(*common, "trainer.pause_at=2", f"run_dir={tmp_path}/run")
    facts = summary(tmp_path / "run")
    assert (facts["status"], facts["step"], facts["val/accuracy"]) == ("paused", 2, SCORES[2])
    assert "is paused" in isotrain(*common, "trainer.pause_at=2", f"run_dir={tmp_path}/run")
    isotrain("resume", tmp_path / "run")
    assert_bit_for_bit(tmp_path / "run", tmp_path / "whole")
    isotrain("branch", tmp_path / "run", "--checkpoint=best", f"run_dir={tmp_path}/again")
    assert summary(tmp_path / "again")["parent"]["step"] == 0
    assert_bit_for_bit(tmp_path / "again", tmp_path / "whole")


@pytest.mark.parametrize("seed", range(5))
def test_plateau_follows_torchs_rule(seed):
    rng = random.Random(seed)
    rule = {"factor": 0.3, "patience": seed % 3, "threshold": 0.05, "cooldown": seed % 2}
    ours, theirs = (torch.optim.SGD([torch.zeros(1)], lr=2.0) for _ in range(2))
    plateau = Plateau(ours, min_lr_ratio=0.01, **rule)
    reference = torch.optim.lr_scheduler.ReduceLROnPlateau(theirs, min_lr=0.02, **rule)
    for step in range(30):
        ours.step()
        plateau.step()
        plateau.observe(loss := rng.random() + 5 / (step + 1))
        reference.step(loss)
        assert ours.param_groups[0]["lr"] == pytest.approx(theirs.param_groups[0]["lr"])
    assert ours.param_groups[0]["lr"] < 2


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("max", "r2 bleu iou acc_top1 mIoU rougeL f1 top5 val/f1/0 tokens_per_second mAP50 pass@1"),
        ("min", "loss top1_error val/accuracy/loss wer rmse peak_memory negative_log_likelihood"),
        (None, "val/account neg_loss error_reduction accuracy_drop val/loss/sharpness val/score"),
    ],
)
def test_the_direction_of_a_name(mode, names):
    assert {name: known_mode(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


def test_lengths_and_caps(tmp_path):
    (tmp_path / "a.txt").write_text("abcdefghij" * 100)
    data = [*TINY, f"data.path={tmp_path}/a.txt", "data.val_fraction=0.5", "device=cpu"]
    isotrain("train", *data, "trainer.max_tokens=1e3", f"run_dir={tmp_path}/run")
    # An epoch has 31 samples of 16 tokens, in batches of 11, 11 and 9.
    assert summary(tmp_path / "run")["step"] == 7
    pairs = ["data=pairs", "logger=none", "trainer.max_tokens=1000"]
    assert "samples with one number of `tokens`" in isotrain("train", *pairs, code=1)
    capped = isotrain("eval", tmp_path / "run", "trainer.eval_samples=2").splitlines()[-1]
    assert 0 < abs(json.loads(capped)["val/loss"] - summary(tmp_path / "run")["val/loss"]) < 0.1


def test_the_warm_up_of_the_average(tmp_path):
    ema = ["trainer.ema_decay=0.3", "trainer.ema_warmup=true", "checkpoint.keep_every=1"]
    isotrain("train", *steered("Scripted", *ema), f"run_dir={tmp_path}")
    saved = [load_file(file) for file in sorted(tmp_path.glob("checkpoints/*/rank-*"))]
    for step, decay in ((2, 3 / 12), (6, 0.3)):
        before, now = saved[step - 2]["average/head.bias"], saved[step - 1]
        expected = decay * before + (1 - decay) * now["model/head.bias"]
        assert torch.allclose(now["average/head.bias"], expected, atol=1e-7)
