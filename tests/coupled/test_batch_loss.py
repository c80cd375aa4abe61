"""`batch_loss` and `before_forward`, against plain PyTorch on the whole batch."""

import signal

import pytest
import torch

from isotrain import build
from isotrain.config.compose import compose
from isotrain.training.batches import Batches
from isotrain.training.seeds import reseed
from tests.checkpoint.lives import assert_bit_for_bit, layout, weights
from tests.coupled.models import coupled
from tests.harness import curve, isotrain, summary

CONSTANT = ["scheduler=constant", "scheduler.warmup_steps=0", "device=cpu"]
slow = pytest.mark.slow


def plain_loop(overrides, loss_of, micro_batch_size=11):
    config = compose(overrides)
    data, losses = build.data(config), {}
    model = build.model(config, data.info)
    optimizer = build.optimizer_factory(config)(build.groups(config, model))
    batches = Batches(data.train, data.collate, 11, micro_batch_size, config.seed)
    for step in range(1, 7):
        loss = loss_of(model, batches[step - 1])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.item()
    return model, data, losses


def whole_loss(model, batch):
    outputs = model(batch)
    return model.batch_loss(outputs)["loss"] + outputs["loss_size"] / len(batch["x"])


TOWERS = coupled("Towers", *CONSTANT, "+data.val_fraction=0.3")


@pytest.mark.parametrize(
    ("name", "processes", "micro"),
    [
        ("ddp", 2, 3),
        ("zero3", 3, 6),  # one pass, and an idle rank
        *(pytest.param(*case, marks=slow) for case in [("ddp", 1, 11), ("ddp", 2, 6)]),
        *(pytest.param(name, 3, 3, marks=slow) for name in ("zero1", "zero2", "zero3", "fsdp")),
    ],
)
def test_any_layout_equals_one_pass_over_the_whole_batch(tmp_path, name, processes, micro):
    model, data, losses = plain_loop(TOWERS, lambda m, micros: whole_loss(m, micros[0].batch))
    cut = f"trainer.micro_batch_size={micro}"
    isotrain("train", *TOWERS, *layout(name, processes), cut, f"run_dir={tmp_path}")
    assert curve(tmp_path, "train/loss") == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(weights(tmp_path), model.state_dict(), atol=1e-6, rtol=1e-5)
    assert abs(model.temperature - 0.5) > 1e-3

    groups = [data.collate([data.val[i] for i in part]) for part in (range(11), range(11, 15))]
    expected = sum(whole_loss(model, group).item() * len(group["x"]) for group in groups) / 15
    assert summary(tmp_path)["val/loss"] == pytest.approx(expected, rel=1e-5)
    assert summary(tmp_path)["val/group"] == pytest.approx((11 * 11 + 4 * 4) / 15)


@pytest.mark.parametrize("micro", [4, pytest.param(2, marks=slow)])
def test_ranks_that_take_different_paths_at_stage_3(tmp_path, micro):
    overrides = coupled("WanderingTowers", *CONSTANT, "timeout=20")
    model, _, losses = plain_loop(overrides, lambda m, micros: whole_loss(m, micros[0].batch))
    cut = f"trainer.micro_batch_size={micro}"
    isotrain("train", *overrides, *layout("zero3", 3), cut, f"run_dir={tmp_path}")
    assert curve(tmp_path, "train/loss") == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(weights(tmp_path), model.state_dict(), atol=1e-6, rtol=1e-5)


def test_exact_with_dropout_batch_norm_ragged_rows_and_a_resume(tmp_path):
    train = ["train", *coupled("OnlyCoupled", "exact=true", "device=cpu", noisy=True)]
    isotrain(*train, f"run_dir={tmp_path}/one")
    moved = [*train, f"run_dir={tmp_path}/moved"]
    isotrain(*moved, *layout("zero3", 3), env={"STOP_AT": "3"}, code=128 + signal.SIGUSR1)
    isotrain(*moved, *layout("ddp", 2))
    assert_bit_for_bit(tmp_path / "moved", tmp_path / "one")
    # Buffers move once for each update or micro-batch, but not for the epoch's lone last sample.
    state = weights(tmp_path / "one")
    assert state["projector.1.num_batches_tracked"] == 5
    assert state["left.0.2.num_batches_tracked"] == 5 * 4


def test_tokens_that_are_drawn_during_the_update_are_counted(tmp_path):
    def loss_of(model, micros):
        batches = []
        for micro in micros:
            reseed("before_forward", micro.seed)
            with torch.no_grad():
                batches.append(model.before_forward(micro.batch))
        whole = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        return model.train()(whole)["loss"] / whole["actions"].sum()

    overrides = coupled("Rollouts", *CONSTANT)
    model, _, losses = plain_loop(overrides, loss_of, micro_batch_size=3)
    isotrain("train", *overrides, *layout("zero3", 3), f"run_dir={tmp_path}")
    assert curve(tmp_path, "train/loss") == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(weights(tmp_path), model.state_dict(), atol=1e-6, rtol=1e-5)


@slow
@pytest.mark.parametrize(
    "overrides",
    [
        coupled("Towers", noisy=True),
        coupled("Towers", "precision=fp16"),
        coupled("Towers", "precision=bf16_weights", "sharding=zero"),
        coupled("Rollouts", "exact=true"),
    ],
    ids=["noisy", "fp16", "bf16_weights", "rollouts"],
)
def test_verify_and_plan(overrides):
    assert "does not change" in isotrain("verify", *overrides, timeout=300)
    assert "cannot be traced" not in isotrain("plan", *overrides)
