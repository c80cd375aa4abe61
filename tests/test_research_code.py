"""State in the model, changes during a run, and others' optimizers, against plain PyTorch."""

import json
import signal

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from isotrain import build
from isotrain.config.compose import compose
from isotrain.training.batches import Batches
from isotrain.training.seeds import reseed
from tests.checkpoint.lives import assert_bit_for_bit, layout
from tests.harness import curve, isotrain, summary
from tests.research import optimizer, research

pytestmark = pytest.mark.slow

RECOMPUTE = "trainer.activation_checkpointing=true"
STOPPED = 128 + signal.SIGUSR1


def plain_loop(overrides):
    """The losses and the final state of an ordinary loop with gradient accumulation."""
    config = compose(overrides)
    data, settings = build.data(config), config.trainer
    model = build.model(config, data.info)
    optim = build.optimizer_factory(config)(build.groups(config, model))
    config.scheduler["warmup_steps"] = 1
    scheduler, losses = build.scheduler(config, optim), {}
    getattr(optim, "train", lambda: None)()
    batches = Batches(data.train, data.collate, settings.batch_size, 3, config.seed)
    norms = [m for m in model.modules() if isinstance(m, torch.nn.BatchNorm1d)]
    for step in range(1, settings.max_steps + 1):
        getattr(model, "on_update", lambda step: None)(step)
        for norm in norms:
            start = norm.running_mean.clone(), norm.running_var.clone()
            norm.forward = lambda x, m=norm, start=start: (
                F.batch_norm(x, *start, m.weight, m.bias)
                if x.numel() == 4 == x.shape[1]
                else type(m).forward(m, x)
            )
        samples, outputs = sum(micro.samples for micro in batches[step - 1]), []
        for micro in batches[step - 1]:
            reseed(micro.seed)
            outputs.append(model(micro.batch))
            loss = sum(out for name, out in outputs[-1].items() if "loss" in name) / samples
            loss.backward()
            losses[step] = losses.get(step, 0) + loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optim.step()
        optim.zero_grad()
        scheduler.step()
        if hasattr(model, "after_update"):
            with torch.no_grad():
                model.after_update(step, {"guess": torch.cat([one["guess"] for one in outputs])})
    getattr(optim, "eval", lambda: None)()
    return losses, model.state_dict()


def assert_plain(run, experiment, *layouts):
    """Train on the first layout, and go on with each other one two updates later."""
    command = ["train", *experiment, "device=cpu", f"run_dir={run}"]
    for number, overrides in enumerate(layouts[:-1]):
        isotrain(*command, *overrides, env={"STOP_AT": str(2 * number + 3)}, code=STOPPED)
    output = isotrain(*command, *layouts[-1])
    losses, state = plain_loop(experiment)
    assert curve(run, "train/loss") == pytest.approx(losses, rel=1e-5)
    final = load_file(run / "model.safetensors")
    torch.testing.assert_close(final, dict(state), rtol=1e-5, atol=2e-6)
    return output


@pytest.mark.parametrize(
    "layouts",
    [
        [layout("ddp", 1)],
        [layout("ddp", 2), [*layout("zero3", 3), RECOMPUTE]],
        [layout("fsdp", 3), layout("zero1", 2)],
    ],
)
def test_batch_norm_and_spectral_norm_end_as_in_one_process(layouts, tmp_path):
    experiment = research("Normalised", "trainer.batch_size=10")  # so one micro-batch is one sample
    assert "forward pass writes" not in assert_plain(tmp_path, experiment, *layouts)


@pytest.mark.parametrize("layouts", [["ddp", "zero3"], ["fsdp", "zero2"]])
def test_after_update_gets_the_whole_batch_and_its_writes_are_saved(layouts, tmp_path):
    output = assert_plain(tmp_path, research("Queue"), *(layout(name, 3) for name in layouts))
    assert "forward pass writes" not in output


@pytest.mark.parametrize("where", ["forward", "data"])
def test_any_other_buffer_that_a_pass_writes_needs_one_process(where):
    output = isotrain("train", *research("Queue", where=where), "num_processes=2", code=1)
    assert "A forward pass writes the buffer queue" in output
    assert "after_update" in output and "num_processes=1" in output


@pytest.mark.parametrize("model", ["Thaws", "AssignsData"])
@pytest.mark.parametrize("layouts", [["fsdp"], ["ddp", "zero3"]])
def test_a_hook_may_thaw_assign_and_call_the_model(model, layouts, tmp_path):
    assert_plain(tmp_path, research(model), *(layout(name, 2) for name in layouts))


def test_thawing_under_fsdp_with_16_bit_weights(tmp_path):
    for name in ("fsdp", "zero2"):
        half = ["precision=bf16_weights", "device=cpu", f"run_dir={tmp_path / name}"]
        isotrain("train", *research("Thaws"), *layout(name, 2), *half)
    ours, theirs = (curve(tmp_path / name, "grad_norm") for name in ("fsdp", "zero2"))
    assert ours == pytest.approx(theirs, rel=2e-2)


def test_thawing_what_the_constructor_froze_names_the_rule_that_works(tmp_path):
    rule = "param_groups=[{match:blocks,freeze:false}]"
    assert rule in isotrain("train", *research("Thaws", frozen=True), code=1)
    assert_plain(tmp_path, research("Thaws", rule, frozen=True), layout("fsdp", 2))


@pytest.mark.parametrize("name", ["ddp", "zero3"])
def test_a_gradient_penalty_with_activation_checkpointing(name, tmp_path):
    assert_plain(tmp_path, research("Penalty"), [*layout(name, 2), RECOMPUTE])


@pytest.mark.parametrize(
    "experiment",
    [
        research("Penalty"),
        research("Penalty", second_order=False),
        *(research("Constrains", which=which) for which in ("root", "block", "in_place")),
    ],
    ids=["penalty", "attack", "root", "block", "in_place"],
)
def test_fsdp_stops_at_once_and_names_zero(experiment, tmp_path):
    output = isotrain(
        "train", *experiment, "sharding=fsdp", "device=cpu", f"run_dir={tmp_path}", code=1
    )
    assert "sharding=zero" in output and "Traceback" not in output
    assert curve(tmp_path, "train/loss") == {}


@pytest.mark.parametrize("name", ["ddp", "zero3", "fsdp"])
def test_weights_that_are_rescaled_for_evaluation_are_not_saved_so(name, tmp_path):
    assert_plain(tmp_path, research("Rescales"), layout(name, 2), layout(name, 2))


def test_state_that_only_state_dict_reaches_resumes_on_another_layout(tmp_path):
    # Its arguments have the names of ZeroOptimizer's.
    own = ["+optimizer.stage=2", "+optimizer.chunk_size=0.4", "+optimizer.device=here"]
    experiment = research("Stoppable", *optimizer("Lookahead", *own))
    assert_plain(tmp_path, experiment, layout("zero2", 3), layout("ddp", 1), layout("zero3", 2))


def test_a_schedule_free_optimizer_evaluates_and_exports_its_average(tmp_path):
    experiment = research("Stoppable", *optimizer("ScheduleFree"))
    assert_plain(run := tmp_path / "run", experiment, layout("zero3", 2), layout("ddp", 1))
    evaluated = json.loads(isotrain("eval", run).splitlines()[-1])
    assert evaluated["val/loss"] == pytest.approx(summary(run)["val/loss"])
    for every in (1, 6):
        isotrain("train", *experiment, f"checkpoint.every={every}", f"run_dir={tmp_path}/{every}")
    assert_bit_for_bit(tmp_path / "1", tmp_path / "6")


def test_an_optimizer_that_sums_over_all_parameters_needs_ddp(tmp_path):
    experiment = research("Net", *optimizer("GlobalNorm"), "device=cpu", "num_processes=2")
    output = isotrain("train", *experiment, "sharding=zero", code=1)
    assert "GlobalNorm takes other steps on a part" in output and "Use sharding=ddp" in output
    facts = json.loads(isotrain("plan", *experiment, "--json"))
    assert [name for name, row in facts["layouts"].items() if not row["refused"]] == ["ddp"]
    assert_plain(tmp_path, experiment, ["sharding=ddp"])
