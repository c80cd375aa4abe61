"""With default settings, a ported model gives its plain loop's result, or is refused by name."""

import functools
import itertools
import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from isotrain import build
from isotrain.config.compose import compose
from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks
from isotrain.training import trials
from isotrain.training.batches import Batches
from isotrain.training.initialise import whole
from isotrain.training.seeds import reseed
from isotrain.training.update import update
from tests import ported
from tests.cases import call, cases_on_ranks
from tests.checkpoint.lives import assert_bit_for_bit, layout
from tests.harness import curve, isotrain, summary
from tests.toys import Net, toy

PLAIN = ["scheduler=constant", "scheduler.warmup_steps=0", "device=cpu"]
WHOLE = "trainer.micro_batch_size=11"


def model(name, *overrides, **arguments):
    return [*toy(**arguments), f"model._target_=tests.{name}", *PLAIN, *overrides]


@functools.cache
def ranks():
    os.environ["LOCAL_WORLD_SIZE"] = os.environ["WORLD_SIZE"]
    return Ranks("cpu", 60)


def started(overrides):
    config = compose(overrides)
    return config, build.data(config), build.train_state(config, {}, ranks())


def equals_one_pass_in_plain_pytorch(overrides, tolerance=1e-5, spreads=None):
    config, data, state = started(overrides)
    plain = build.model(config, {})
    for module in plain.modules():
        module.__class__ = nn.BatchNorm1d if type(module) is nn.SyncBatchNorm else type(module)
    optimizer = build.optimizer_factory(config)(build.groups(config, plain))
    wholes, sizes = Batches(data.train, data.collate, 11, 11, config.seed), []
    state.passes.model.register_forward_pre_hook(lambda _, batch: sizes.append(len(batch[0]["x"])))
    for step, batch in enumerate(build.batches(config, data, ranks(), range(4)), 1):
        outcome, (one,) = update(state, step, batch), wholes[step - 1]
        getattr(plain, "on_update", bool)(step)
        reseed(one.seed)
        (loss := Net.forward(plain, one.batch)["loss"] / 11).backward()
        norm = nn.utils.get_total_norm([p.grad.to_dense() for p in plain.parameters()])
        nn.utils.clip_grads_with_norm_(plain.parameters(), 1.0, norm, foreach=False)
        optimizer.step()
        optimizer.zero_grad()
        found = outcome.metrics["loss"], outcome.grad_norm
        assert found == pytest.approx((loss.item(), norm.item()), rel=tolerance)
    buffers = dict(state.sharded.model.named_buffers())
    torch.testing.assert_close(buffers, dict(plain.named_buffers()), rtol=1e-4, atol=1e-6)
    assert spreads is None or (sizes[-1] < 11) == spreads


def batch_norm_sees_the_whole_batch(strategy, quirk=None, extra=None):
    overrides = model("ported.Normed", WHOLE, *layout(strategy, 2), *[extra] * bool(extra))
    spreads = not (quirk or extra == "exact=true")
    equals_one_pass_in_plain_pytorch([*overrides, f"+model.quirk={quirk}"], 1e-4, spreads)


def accelerate_is_hidden():
    equals_one_pass_in_plain_pytorch(model("ported.Boxes"))


def float64_stays_float64(strategy):
    equals_one_pass_in_plain_pytorch(model("ported.Double", *layout(strategy, 2)), 1e-12)


def sparse_gradients():
    equals_one_pass_in_plain_pytorch(model("ported.Sparse", "optimizer.weight_decay=0"))


def only_the_models_own_collective_is_refused(strategy):
    config, data, state = started(model("ported.Boxes", *layout(strategy, 2)))
    trials.refuse_collectives(state.passes, config, data)
    state.sharded.model.by_itself = True
    with pytest.raises(UserError, match=r"ported\.py:\d+.*`counts`"):
        trials.refuse_collectives(state.passes, config, data)


def the_fixed_batch_has_one_loss(strategy):
    config, data, state = started(model("toys.Net", *layout(strategy, 2), dropout=0.3))
    plain, expected = build.model(config, {}), {"train/loss": 0.0, "eval/loss": 0.0}
    for name, first in itertools.product(expected, range(0, 8, 2)):
        reseed(0)
        batch = data.collate([data.train[first], data.train[first + 1]])
        expected[name] += plain.train(name == "train/loss")(batch)["loss"].item() / 8
    assert trials.fixed_batch_losses(state.passes, data) == pytest.approx(expected)


test_on_two_ranks = cases_on_ranks(
    2,
    call,
    [
        *((batch_norm_sees_the_whole_batch, name) for name in ("ddp", "zero2", "zero3", "fsdp")),
        (batch_norm_sees_the_whole_batch, "zero3", None, "trainer.activation_checkpointing=true"),
        (batch_norm_sees_the_whole_batch, "ddp", None, "exact=true"),
        (batch_norm_sees_the_whole_batch, "ddp", "noise"),
        (batch_norm_sees_the_whole_batch, "zero3", "noise"),
        (batch_norm_sees_the_whole_batch, "ddp", "interacts"),
        (accelerate_is_hidden,),
        *((float64_stays_float64, name) for name in ("ddp", "zero2")),
        (sparse_gradients,),
        *((only_the_models_own_collective_is_refused, name) for name in ("ddp", "zero3", "fsdp")),
        *((the_fixed_batch_has_one_loss, name) for name in ("zero3", "fsdp")),
    ],
    timeout=300,
)


def a_mean_is_refused(name, arguments, refused):
    config, data, state = started(model(name, **arguments))
    if refused:
        with pytest.raises(UserError, match="Return a sum, not a mean"):
            trials.refuse_means(state.passes, config, data)
        state.sharded.model.couples_samples = True
    trials.refuse_means(state.passes, config, data)


test_on_one_rank = cases_on_ranks(
    1,
    call,
    [
        (sparse_gradients,),
        (a_mean_is_refused, "toys.Mean", {}, True),
        (a_mean_is_refused, "toys.Mean", {"dropout": 0.5, "batch_norm": True}, True),
        (a_mean_is_refused, "ported.MeanMetric", {"dropout": 0.5}, True),
        (a_mean_is_refused, "toys.Awkward", {}, False),
        (a_mean_is_refused, "toys.Net", {"dropout": 0.5}, False),
        (a_mean_is_refused, "toys.Unseeded", {}, False),
        (a_mean_is_refused, "research.Penalty", {}, False),
    ],
)


class FrozenNorm(Net):
    def __init__(self):
        super().__init__(batch_norm=True)
        self.blocks.requires_grad_(False).eval()


@pytest.mark.parametrize(
    ("name", "size"), [("toys.Net", 8), ("ported.Normed", 11), ("test_ported.FrozenNorm", 8)]
)
def test_auto_is_the_whole_batch_for_batch_statistics(name, size):
    config = compose(model(name, "trainer.micro_batch_size=auto"))
    build.settle_micro_batches(config, build.data(config), {})
    assert config.trainer.micro_batch_size == size


@pytest.mark.parametrize("wrapper", [ported.Distils, ported.Forwards])
def test_each_part_gets_its_hook_and_frozen_weights_stay(wrapper):
    built = whole(functools.partial(wrapper, copies=True), seed=0)
    assert all(p.min() >= 2 for p in built.student.parameters())
    assert all(p.max() < 1 for p in built.teacher.parameters())
    torch.testing.assert_close(built.copy.state_dict(), built.student.state_dict(), rtol=0, atol=0)


def test_weights_that_a_constructor_loaded_stay_even_if_they_train():
    stored = Net().state_dict()

    def construct():
        (part := ported.Filled()).load_state_dict({"head.bias": stored["head.bias"]}, strict=False)
        return nn.Sequential(part)

    head = whole(construct, seed=0)[0].head
    assert head.bias == stored["head.bias"] and head.weight.min() >= 2


@pytest.mark.slow
def test_a_teacher_from_load_at_stage_3(tmp_path):
    isotrain("train", *model("ported.Filled"), f"run_dir={tmp_path}/teacher")
    student = model("ported.Forwards", "exact=true", teacher=tmp_path / "teacher")
    for name in ("ddp", "zero3"):
        output = isotrain("train", *student, *layout(name, 2), f"run_dir={tmp_path / name}")
    assert "whole model" not in output
    assert_bit_for_bit(tmp_path / "ddp", tmp_path / "zero3")
    teacher, both = (load_file(tmp_path / n / "model.safetensors") for n in ("teacher", "zero3"))
    assert all(torch.equal(both[f"teacher.{name}"], values) for name, values in teacher.items())


def test_a_fault_in_validation_shows_before_the_first_update(tmp_path):
    failing = {"FAIL_IN": "metrics", "FAIL_FROM": "1"}
    command = ["train", *model("ported.FailsToEvaluate"), f"run_dir={tmp_path}"]
    assert "a bug in evaluation" in isotrain(*command, env=failing, code=1)
    assert curve(tmp_path, "train/loss") == {}


@pytest.mark.parametrize(
    ("strategy", "where"),
    [
        ("zero3", "forward"),
        pytest.param("fsdp", "forward", marks=pytest.mark.slow),
        pytest.param("ddp", "metrics", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_failed_evaluation_saves_and_the_resume_makes_up_for_it(strategy, where, tmp_path):
    experiment = model("ported.FailsToEvaluate", "trainer.ema_decay=0.5", "trainer.max_steps=4")
    command = ["train", *experiment, f"run_dir={tmp_path}/run"]
    failing = {"FAIL_IN": where, "FAIL_FROM": "3"}
    output = isotrain(*command, *layout(strategy, 2), env=failing, code=1)
    assert "a bug in evaluation" in output and "Update 3 is saved" in output
    assert "resuming after update 3" in isotrain(*command)
    isotrain("train", *experiment, f"run_dir={tmp_path}/unbroken")
    for name in ("train/loss", "val/loss", "val/fifth"):
        expected = curve(tmp_path / "unbroken", name)
        assert curve(tmp_path / "run", name) == pytest.approx(expected, rel=1e-4)
    # The trial's passes, which the model counts, left no trace.
    config = compose(experiment)
    data, plain = build.data(config), build.model(config, {})
    (first,) = Batches(data.train, data.collate, 11, 11, config.seed)[0]
    loss = Net.forward(plain, first.batch)["loss"].item() / 11
    assert curve(tmp_path / "run", "train/loss")[1] == pytest.approx(loss, rel=1e-5)
    assert summary(tmp_path / "run")["best_step"] == summary(tmp_path / "unbroken")["best_step"]
