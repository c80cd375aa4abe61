"""trainer.phases, against the loop that a GAN's author would write."""

import signal

import pytest
import torch

from isotrain import build
from isotrain.config.compose import compose
from isotrain.errors import UserError
from isotrain.training.batches import Batches
from isotrain.training.seeds import derive, reseed
from tests.checkpoint.lives import assert_bit_for_bit, layout, weights
from tests.coupled.models import PHASES, Gan, coupled
from tests.harness import curve, isotrain
from tests.toys import Net

PLAIN = ["scheduler=constant", "scheduler.warmup_steps=0", "optimizer.weight_decay=0"]
GAN = coupled("Gan", PHASES, *PLAIN, "trainer.ema_decay=0.7", "trainer.clip_grad_norm=0.5")
GAN.append("trainer.ema_warmup=false")
slow = pytest.mark.slow


def plain_gan(overrides):
    config = compose(overrides)
    data = build.data(config)
    model = build.model(config, {})
    critic = torch.optim.Adam([*model.critic.parameters(), model.shared], lr=0.01, eps=1e-3)
    options = {k: v for k, v in config.optimizer.items() if k != "_target_"} | {"lr": 0.03}
    generator = torch.optim.SGD([*model.generator.parameters(), model.shared], **options)
    decay = torch.optim.lr_scheduler.ExponentialLR(generator, 0.8)
    average = {name: p.detach().clone() for name, p in model.named_parameters()}
    batches, losses = Batches(data.train, data.collate, 11, 3, config.seed), {}
    turns = [("critic", 0, critic), ("critic", 1, critic), ("generator", 0, generator)]
    for step in range(1, 7):
        micros = batches[step - 1]
        for phase, number, optimizer in turns:
            model.zero_grad()
            loss = 0
            for micro in micros:
                reseed(derive(micro.seed, phase, number))
                loss += sum(model(micro.batch, phase).values()) / sum(m.samples for m in micros)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
            optimizer.step()
        decay.step()
        losses[step] = loss.item()
        for name, p in model.named_parameters():
            average[name].lerp_(p.detach(), 0.3)
    return losses, average


@pytest.mark.parametrize(
    "name", ["ddp", "zero3", *(pytest.param(n, marks=slow) for n in ("zero1", "zero2", "fsdp"))]
)
def test_a_gan_equals_the_plain_loop(tmp_path, name):
    overrides = [*GAN, "device=cpu", f"+model.penalty={float(name != 'fsdp')}"]
    losses, average = plain_gan(overrides)
    isotrain("train", *overrides, *layout(name, 3), "trainer.watch_every=2", f"run_dir={tmp_path}")
    assert curve(tmp_path, "train/generator/loss") == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(weights(tmp_path), average, atol=1e-6, rtol=1e-5)
    assert curve(tmp_path, "train/generator/lr")[3] == pytest.approx(0.03 * 0.8**2)
    assert curve(tmp_path, "grad_norm/critic.1.bias") and curve(tmp_path, "grad_norm/shared")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", pytest.param("fp32", marks=slow)])
def test_exact_and_a_resume_on_another_layout(tmp_path, precision):
    train = ["train", *GAN, "model._target_=tests.coupled.models.CoupledGan", "exact=true"]
    train += ["device=cpu", f"precision={precision}"]
    isotrain(*train, f"run_dir={tmp_path}/one")
    moved = [*train, f"run_dir={tmp_path}/moved"]
    isotrain(*moved, *layout("zero3", 3), env={"STOP_AT": "3"}, code=128 + signal.SIGUSR1)
    isotrain(*moved, *layout("zero2", 2))
    assert_bit_for_bit(tmp_path / "moved", tmp_path / "one")
    assert curve(tmp_path / "one", "train/generator/loss_spread")
    assert precision == "fp32" or 0 < curve(tmp_path / "one", "skipped_updates")[6] < 12


@slow
@pytest.mark.parametrize("model", ["Gan", "CoupledGan"])
def test_verify_and_plan(model):
    overrides = [*GAN, f"model._target_=tests.coupled.models.{model}"]
    assert "does not change" in isotrain("verify", *overrides, timeout=300)
    assert "cannot be traced" not in isotrain("plan", *overrides)


@pytest.mark.parametrize(
    ("phases", "model", "message"),
    [
        ("{name:a,match:critic},{name:a,match:generator}", Gan, "same name"),
        ("{name:a,match:critik}", Gan, "'a'.*matches no parameter. Did you mean"),
        ("{name:a,match:critic,repeat:0}", Gan, "repeat must be"),
        ("{name:a,match:critic,optimizer:{lrr:1}}", Gan, r"phases\[a\].optimizer.lrr"),
        ("{name:a,match:head}", Net, r"forward\(batch, phase\)"),
    ],
)
def test_mistakes(phases, model, message):
    with pytest.raises(UserError, match=message):
        config = compose(coupled("Gan", f"trainer.phases=[{phases}]"))
        build.check_spelling(config)
        build.groups(config, model())


def test_what_no_phase_matches_is_refused():
    with pytest.raises(UserError, match="such as shared"):
        build.groups(compose(coupled("Gan", "trainer.phases=[{name:a,match:critic}]")), Gan())
