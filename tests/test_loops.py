"""Loops of one's own, against the same loops in plain PyTorch."""

import math
import signal

import pytest
import torch
from safetensors.torch import load_file

from isotrain import build
from isotrain.config.compose import compose
from isotrain.training.batches import Batches
from isotrain.training.seeds import reseed
from tests.checkpoint.lives import layout
from tests.harness import ROOT, curve, isotrain, summary
from tests.research import research

CONSTANT = ["scheduler=constant", "scheduler.warmup_steps=0", "device=cpu"]
SAM = ["loop=examples.loops.sam.train", "+project.rho=0.2"]
STOPPED = 128 + signal.SIGUSR1


def experiment(*overrides, model="Stoppable", **arguments):
    return research(model, *CONSTANT, *overrides, **arguments)


def train(run, overrides, *layouts):
    """Stop after update 3 on the first of two layouts, and go on with the second."""
    command = ["train", *overrides, f"run_dir={run}"]
    for first in layouts[:-1]:
        isotrain(*command, *first, env={"STOP_AT": "3"}, code=STOPPED, cwd=ROOT)
    return isotrain(*command, *layouts[-1], cwd=ROOT)


class Plain:
    def __init__(self, overrides):
        config = compose(overrides)
        data = build.data(config)
        self.model = build.model(config, data.info)
        self.optimizer = build.optimizer_factory(config)(build.groups(config, self.model))
        batches = Batches(data.train, data.collate, 11, 3, config.seed)
        self.batches, self.losses = [(step + 1, batches[step]) for step in range(6)], {}

    def backward(self, batch):
        self.optimizer.zero_grad()
        total = 0.0
        for micro in batch:
            reseed(micro.seed)
            loss = self.model(micro.batch)["loss"] / sum(one.samples for one in batch)
            loss.backward()
            total += loss.item()
        return total

    def norm(self):
        return torch.nn.utils.get_total_norm([p.grad for p in self.model.parameters()]).item()

    def step(self):
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()

    def assert_equals(self, run, tolerance=1e-5):
        assert curve(run, "train/loss") == pytest.approx(self.losses, rel=tolerance)
        weights = load_file(run / "model.safetensors")
        torch.testing.assert_close(weights, self.model.state_dict(), rtol=0, atol=tolerance)


def plain_sam(overrides):
    plain = Plain(overrides)
    for step, batch in plain.batches:
        plain.losses[step] = plain.backward(batch)
        before, norm = {k: v.clone() for k, v in plain.model.state_dict().items()}, plain.norm()
        for parameter in plain.model.parameters():
            parameter.data += 0.2 * parameter.grad / norm
        plain.backward(batch)
        plain.model.load_state_dict(before)  # with the statistics of the first pass
        plain.step()
    return plain


@pytest.mark.parametrize(
    "layouts",
    [
        [layout("ddp", 2), layout("zero3", 2)],
        pytest.param([layout("zero1", 2), layout("zero2", 3)], marks=pytest.mark.slow),
        pytest.param([layout("fsdp", 2), layout("ddp", 1)], marks=pytest.mark.slow),
    ],
)
def test_sam(layouts, tmp_path):
    overrides = experiment(*SAM, dropout=0.1, batch_norm=True)
    train(tmp_path, overrides, *layouts)
    plain_sam(overrides).assert_equals(tmp_path)
    assert min(curve(tmp_path, "train/sharpness").values()) > 0


@pytest.mark.slow
def test_sam_has_the_same_bits_on_every_layout(tmp_path):
    overrides = experiment(*SAM, "exact=true", dropout=0.1, batch_norm=True)
    train(tmp_path / "one", overrides, layout("ddp", 1))
    train(tmp_path / "many", overrides, layout("ddp", 2), layout("zero3", 3))
    assert len({summary(run)["weights_sha256"] for run in tmp_path.iterdir()}) == 1
    plain_sam(overrides).assert_equals(tmp_path / "many")


def test_skipping_a_spike_and_the_loops_own_state(tmp_path):
    overrides = experiment("loop=examples.loops.spikes.train", "+project.spike=0.6")
    train(tmp_path, overrides, layout("zero2", 2), layout("ddp", 1))
    plain, usual, skipped = Plain(overrides), math.inf, 0
    for step, batch in plain.batches:
        plain.losses[step] = plain.backward(batch)
        if (norm := plain.norm()) < 0.6 * usual:
            plain.step()
            usual = norm if step == 1 else 0.9 * usual + 0.1 * norm
        else:
            skipped += 1
    plain.assert_equals(tmp_path)
    assert 0 < curve(tmp_path, "train/skipped")[6] == skipped < 5


def test_lbfgs(tmp_path):
    lbfgs = "+optimizer={_target_:torch.optim.LBFGS,lr:0.1,max_iter:2,history_size:3}"
    overrides = experiment("loop=examples.loops.lbfgs.train", "~optimizer", lbfgs, dropout=0.1)
    overrides.append("trainer.clip_grad_norm=null")
    train(tmp_path, overrides, layout("ddp", 2), layout("ddp", 1))
    plain = Plain(overrides)
    for step, batch in plain.batches:
        plain.losses[step] = plain.optimizer.step(lambda batch=batch: plain.backward(batch))
    plain.assert_equals(tmp_path, 1e-4)


def overflows_in_its_second_pass(trainer):
    """SAM, whose way back at update 2 comes after an overflow."""
    backward, calls = trainer.backward, []

    def failing(batch):
        calls.append(None)
        trainer.model.overflows = len(calls) == 2 * trainer.config.project.at
        return backward(batch)

    trainer.backward = failing
    from examples.loops import sam

    sam.train(trainer)


def test_an_overflow_voids_the_step_and_all_the_updates_edits(tmp_path):
    loop = ["loop=tests.test_loops.overflows_in_its_second_pass", "+project={rho:0.2,at:5}"]
    overrides = experiment(*loop, "precision=fp16", "trainer.eval_every=1", model="Overflows")
    train(tmp_path, overrides, layout("zero3", 2))
    losses, skipped = curve(tmp_path, "val/loss"), curve(tmp_path, "skipped_updates")
    assert losses[3] != losses[4] == losses[5] != losses[6]
    assert (skipped[5], curve(tmp_path, "grad_norm")[5]) == (skipped[4] + 1, None)


def breaks(trainer):
    for step, batch in trainer.batches():
        trainer.report({} if step == 1 else trainer.update(batch))
        if step == 2:
            break


def test_a_loop_may_skip_a_batch_and_end_the_run(tmp_path):
    train(tmp_path, experiment("loop=tests.test_loops.breaks"), [])
    facts = summary(tmp_path)
    assert (facts["status"], facts["step"], facts["stopped_early"]) == ("finished", 2, True)
    assert curve(tmp_path, "train/loss")[1] is None and list(curve(tmp_path, "val/loss")) == [2]
    assert (tmp_path / "model.safetensors").exists()


def forgets_to_report(trainer):
    for _, batch in trainer.batches():
        trainer.update(batch)


def forgets_to_step(trainer):
    for _, batch in trainer.batches():
        trainer.report(trainer.backward(batch))


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        ("forgets_to_report", "left update 1 without trainer.report"),
        ("forgets_to_step", "Call trainer.step() or trainer.zero_grad()"),
        ("plain_sa", "Did you mean 'plain_sam'"),
    ],
)
def test_mistakes_in_a_loop_are_named(loop, message):
    output = isotrain("train", *experiment(f"loop=tests.test_loops.{loop}"), code=1, cwd=ROOT)
    assert message in output and "Traceback" not in output


def follows_the_layout(trainer):
    for _, batch in trainer.batches():
        metrics = trainer.backward(batch)
        with trainer.shards() as shards:
            for shard in shards:
                shard.grad.div_(shard.grad.norm() + 1e-9)
        trainer.step()
        trainer.report(metrics)


@pytest.mark.slow
def test_verify_compares_a_loops_layouts_with_one_process():
    output = isotrain("verify", *experiment(*SAM, dropout=0.1), cwd=ROOT, timeout=300)
    assert output.count(" ok\n") == 8 and "with one process" in output
    wrong = experiment("loop=tests.test_loops.follows_the_layout")
    output = isotrain("verify", *wrong, cwd=ROOT, code=1, timeout=300)
    assert "DIFFERS" in output and "With 'ddp x 2'" not in output
