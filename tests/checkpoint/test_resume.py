import json
import shutil
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file

from isotrain.models.gpt import GPT
from tests.checkpoint.lives import (
    TRAIN,
    assert_bit_for_bit,
    layout,
    paused_before,
    saved_steps,
    snapshot,
    stop_after,
    weights,
)
from tests.harness import assert_same_curves, curve, isotrain, summary
from tests.toys import toy

needs_8bit = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")


def test_the_same_command_goes_on_after_a_kill_bit_for_bit(tmp_path, unbroken):
    run_dir = tmp_path / "run"
    command = [*TRAIN, *layout("zero2", 2), f"run_dir={run_dir}"]
    for step, saved in ((2, []), (6, [3, 4])):  # 3 is the best so far
        running = paused_before(step, tmp_path / f"pause {step}", *command)
        running.until(lambda step=step: step - 1 in curve(run_dir, "lr"))
        running.kill()
        running.wait()
        assert saved_steps(run_dir) == saved
    lines = (run_dir / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (run_dir / "metrics.jsonl").write_bytes(b"".join(lines) + b'{"step": 6, "train/lo')

    assert "resuming after update 4" in isotrain(*command)
    assert_bit_for_bit(run_dir, unbroken)
    assert (run_dir / "metrics.jsonl").read_bytes().splitlines(keepends=True)[:5] == lines[:5]
    assert saved_steps(run_dir) == [4, 6]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("ddp", ["precision=fp16", "optimizer=adamw", "scheduler=one_cycle"]),
        ("zero3", ["precision=bf16_weights", "sharding.offload=true", "optimizer=muon"]),
        ("fsdp", ["precision=bf16", "trainer.ema_decay=0.5", "+model.batch_norm=true"]),
    ],
)
def test_scale_masters_and_batch_statistics_resume_bit_for_bit(tmp_path, strategy, options):
    model = [*toy(dropout=0.2), "model._target_=tests.checkpoint.lives.PausingNet"]
    command = ["train", *model, *layout(strategy, 2), *options, "device=cpu"]
    isotrain(*command, f"run_dir={tmp_path / 'unbroken'}")
    stop_after(4, *command, f"run_dir={tmp_path / 'run'}")
    isotrain("resume", tmp_path / "run")
    assert_bit_for_bit(tmp_path / "run", tmp_path / "unbroken")
    if "precision=fp16" in options:
        assert 0 < curve(tmp_path / "run", "skipped_updates")[4] < 4


def resume_through(run_dir, layouts):
    """From update 3 on, one update on each layout; the last takes the rest."""
    for step, place in enumerate(layouts[:-1], start=4):
        stop_after(step, "resume", run_dir, *layout(*place))
    isotrain("resume", run_dir, *layout(*layouts[-1]))


@pytest.mark.slow
def test_a_run_passes_through_other_layouts(stopped, unbroken):
    resume_through(stopped, [("fsdp", 3), ("ddp", 2), ("zero3", 3)])
    assert_same_curves(stopped, unbroken)
    torch.testing.assert_close(weights(stopped), weights(unbroken))
    assert summary(stopped)["num_processes"] == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "before", "after"),
    [
        ("sgd", ("zero3", 2), ("fsdp", 3)),
        ("adafactor", ("zero1", 3), ("ddp", 1)),
        ("muon", ("ddp", 1), ("zero3", 2)),
        pytest.param("adamw_8bit", ("zero2", 2), ("zero1", 1), marks=needs_8bit),
    ],
)
def test_each_kind_of_optimizer_state_changes_layout(tmp_path, optimizer, before, after):
    command = [*TRAIN, f"optimizer={optimizer}"]
    isotrain(*command, *layout(*before), f"run_dir={tmp_path / 'unbroken'}")
    # As a kill during the last two updates leaves it.
    run_dir = shutil.copytree(tmp_path / "unbroken", tmp_path / "run")
    shutil.rmtree(run_dir / "checkpoints/step-00000006")
    (run_dir / "model.safetensors").unlink()
    (run_dir / "summary.json").write_text(json.dumps(summary(run_dir) | {"status": "running"}))
    assert "resuming after update 4" in isotrain("resume", run_dir, *layout(*after))
    assert_same_curves(run_dir, tmp_path / "unbroken")
    torch.testing.assert_close(weights(run_dir), weights(tmp_path / "unbroken"))


def test_a_changed_experiment_is_refused_with_the_differences_and_nothing_is_touched(stopped):
    before = snapshot(stopped)
    (text := stopped.parent / "other.txt").write_text("Other words. " * 9999)
    output = isotrain(*TRAIN, f"run_dir={stopped}", "seed=1", "model.width=32", code=1)
    assert "seed: 0 -> 1" in output and "model.width: 16 -> 32" in output
    assert "the content differs" in isotrain("resume", stopped, f"data.path={text}", code=1)
    assert "max_steps: 6 -> 5" in isotrain("resume", stopped, "trainer.max_steps=5", code=1)
    assert snapshot(stopped) == before


@pytest.mark.slow
def test_a_finished_run_says_so_and_grows_only_when_asked(unbroken):
    before, rates = snapshot(unbroken), curve(unbroken, "lr")
    assert "is finished" in isotrain(*TRAIN, f"run_dir={unbroken}")
    assert snapshot(unbroken) == before
    changes = ["trainer.max_steps=9", "checkpoint.keep=1", "trainer.eval_every=50", "sharding=ddp"]
    output = isotrain("resume", unbroken, *changes)
    assert "grows from 6 to 9" in output and "schedule" in output
    longer = curve(unbroken, "lr")
    assert list(longer) == list(range(1, 10)) and longer.items() >= rates.items()
    assert longer[7] > rates[6] and saved_steps(unbroken) == [9]
    assert (unbroken / "model.safetensors").read_bytes() != before[unbroken / "model.safetensors"]


def test_a_finished_run_that_lost_its_checkpoints_is_not_started_again(unbroken):
    shutil.rmtree(unbroken / "checkpoints")
    before = snapshot(unbroken)
    assert "init_from=" in isotrain("resume", unbroken, "trainer.max_steps=9", code=1)
    assert snapshot(unbroken) == before


def test_a_kill_after_the_last_save_costs_no_update(runs, unbroken):
    (unbroken / "model.safetensors").unlink()
    (unbroken / "summary.json").write_text(json.dumps(summary(unbroken) | {"status": "running"}))
    isotrain("resume", unbroken)
    assert_bit_for_bit(unbroken, runs / "unbroken")


def test_wandb_continues_the_same_run(tmp_path):
    stop_after(3, *TRAIN, "logger=wandb", f"run_dir={tmp_path}")
    isotrain("resume", tmp_path)
    files = [path.name for path in tmp_path.glob("wandb/offline-run-*/*.wandb")]
    assert files == [f"run-{summary(tmp_path)['id']}.wandb"] * 2


@pytest.mark.slow
def test_init_from_starts_a_new_experiment_that_outlives_its_source(tmp_path, unbroken):
    expected, still = weights(unbroken), [*TRAIN, "optimizer=sgd", "optimizer.lr=0", "seed=5"]
    file = shutil.copy(unbroken / "model.safetensors", tmp_path / "weights.safetensors")
    isotrain(*still, *layout("fsdp", 2), f"init_from={file}", f"run_dir={tmp_path / 'a'}")
    stop_after(1, *still, *layout("zero3", 2), f"init_from={unbroken}", f"run_dir={tmp_path / 'b'}")
    shutil.rmtree(unbroken)
    isotrain("resume", tmp_path / "b", "num_processes=1")
    for run_dir in (tmp_path / "a", tmp_path / "b"):
        torch.testing.assert_close(weights(run_dir), expected, rtol=0, atol=0)
        assert list(curve(run_dir, "lr")) == [1, 2, 3, 4, 5, 6]
    output = isotrain(*TRAIN, "model.layers=3", f"init_from={file}", code=1)
    assert "missing: blocks.2." in output and "Traceback" not in output


def test_eval_gives_the_logged_loss_on_any_layout_and_only_adds_its_results(unbroken, stopped):
    before = snapshot(unbroken)
    for run_dir, step, place in [(unbroken, 6, ("fsdp", 3)), (stopped, 3, ("ddp", 1))]:
        row = json.loads(isotrain("eval", run_dir, *layout(*place)).splitlines()[-1])
        assert row["step"] == step
        assert row["val/loss"] == pytest.approx(curve(unbroken, "val/loss")[step], rel=1e-6)
    shutil.rmtree(unbroken / "evaluations")
    assert snapshot(unbroken) == before


@pytest.mark.slow
def test_eval_on_other_text_keeps_the_runs_characters(tmp_path):
    (tmp_path / "train.txt").write_text("bcd " * 999)
    (tmp_path / "other.txt").write_text("abc " * 99)
    text = ["data.path=train.txt", "data.tokenizer=characters", "data.val_fraction=0.01"]
    isotrain(*TRAIN, *text, "run_dir=run", cwd=tmp_path)
    assert "not the data" not in isotrain("eval", "run", cwd=tmp_path)
    assert "has no 'a'" in isotrain("eval", "run", "data.val_path=other.txt", cwd=tmp_path, code=1)
    output = isotrain("eval", "run", "data.tokenizer=bytes", cwd=tmp_path, code=1)
    assert "vocab_size=4, but this data has 256" in output


def test_export_and_sample_use_any_checkpoint_of_a_moved_run(tmp_path, unbroken):
    run_dir = unbroken.rename(tmp_path / "moved here é")
    for step in (4, 6):
        isotrain("export", run_dir, "--checkpoint", step, "-o", tmp_path / f"{step}.safetensors")
    model = GPT(vocab_size=256, layers=2, heads=2, width=16, tie_embeddings=True)
    model.load_state_dict(load_file(tmp_path / "4.safetensors"))
    assert not torch.equal(model.head.weight, weights(run_dir)["head.weight"])
    model.load_state_dict(load_file(tmp_path / "6.safetensors"))
    torch.testing.assert_close(model.state_dict(), weights(run_dir), rtol=0, atol=0)

    tokens = list(b"Once")
    for _ in range(5):
        tokens.append(int(model.eval().logits(torch.tensor([tokens]))[0, -1].argmax()))
    output = isotrain("sample", run_dir, "--prompt", "Once", "--tokens", 5, "--temperature", 0)
    assert output == bytes(tokens).decode(errors="replace") + "\n"


@pytest.mark.slow
def test_final_weights_are_never_replaced_by_others(unbroken, tmp_path):
    final = unbroken / "model.safetensors"
    before, val_loss = final.read_bytes(), summary(unbroken)["val/loss"]
    shutil.rmtree(unbroken / "checkpoints/step-00000006")
    assert "has the final weights already" in isotrain("export", unbroken)
    assert "final weights" in isotrain("export", unbroken, "--checkpoint=4", "-o", final, code=1)
    isotrain("export", unbroken, "-o", tmp_path / "copy.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "copy.safetensors"), weights(unbroken))
    assert json.loads(isotrain("eval", unbroken).splitlines()[-1]) == {
        "step": 6,
        "val/loss": val_loss,
    }
    isotrain(*TRAIN, f"init_from={unbroken}", "optimizer.lr=0", f"run_dir={tmp_path / 'next'}")
    assert summary(tmp_path / "next")["val/loss"] == pytest.approx(val_loss)

    stop_after(7, "resume", unbroken, "trainer.max_steps=9")
    assert "model-7.safetensors" in isotrain("export", unbroken)
    assert final.read_bytes() == before


def test_an_unfinished_runs_export_is_replaced_by_a_later_one(stopped):
    isotrain("export", stopped)
    early = weights(stopped)["head.weight"].clone()
    stop_after(5, "resume", stopped)
    isotrain("export", stopped)
    assert not torch.equal(weights(stopped)["head.weight"], early)
