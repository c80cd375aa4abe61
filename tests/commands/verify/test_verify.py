import re

import pytest

from tests.harness import isotrain
from tests.research import optimizer, research
from tests.toys import TINY, toy


def verdicts(output):
    return dict(re.findall(r"^(\S.{25}).*  (ok|DIFFERS|refused)", output, re.MULTILINE))


def test_a_sound_model_passes_on_every_layout():
    output = isotrain("verify", *TINY, "model.dropout=0.1", "device=cpu", "--updates=2")
    assert list(verdicts(output).values()) == ["ok"] * 9 and "Not checked" not in output


@pytest.mark.slow
def test_a_run_of_one_update_is_still_validated_and_resumed():
    output = isotrain("verify", *research("ValidatesByRank", "trainer.max_steps=1"), code=1)
    assert "With 'ddp x 2', val/loss is" in output


def test_a_mean_per_micro_batch_is_caught_even_under_dropout():
    output = isotrain("verify", *toy("Mean", dropout=0.1), "--updates=1", code=1)
    assert list(verdicts(output).values()) == ["DIFFERS"] + ["ok"] * 8
    assert "the first parameter that differs is blocks.0.0.weight" in output
    assert "Does the model return a mean?" in output


@pytest.mark.slow
def test_a_metric_that_is_a_mean_is_caught():
    mean = [*toy(), "model._target_=tests.ported.MeanMetric"]
    output = isotrain("verify", *mean, "--updates=1", code=1)
    assert "With 'other micro-batch size', acc is" in output and "switched off" in output


def test_unseeded_randomness_is_caught():
    output = isotrain("verify", *toy("Unseeded"), "--updates=1", code=1)
    assert set(verdicts(output).values()) == {"DIFFERS"}
    assert "generator of its own" in output


def test_a_layout_that_crashes_is_not_taken_for_one_that_refuses():
    output = isotrain("verify", *toy("CrashesOnThree"), "--updates=1", code=1)
    assert "The layout 'zero2 x 3' does not run" in output
    assert output.count("FAILS") == 2 and list(verdicts(output).values()) == ["ok"] * 7


@pytest.mark.parametrize(
    ("experiment", "message"),
    [
        (research("Queue", "trainer.batch_size=3", where="data"), "the buffer queue, and the loss"),
        (research("Counts", "num_processes=2"), "A forward pass writes the buffer seen"),
        (research("ValidatesByRank"), "With 'ddp x 2', val/loss is"),
        (research("Forgets"), "With 'yours', after a save and resume, at update 6"),
        (research("AveragesLater", "trainer.max_steps=93"), "With 'ddp x 2', at update 62"),
    ],
    ids=["read", "written", "validation", "resume", "later"],
)
@pytest.mark.slow
def test_the_first_thing_that_differs_is_named(experiment, message):
    assert message in isotrain("verify", *experiment, "--updates=1", "device=cpu", code=1)


def test_exact_demands_equality():
    output = isotrain("verify", *research("Wide"), "exact=true", "--updates=1", "device=cpu")
    assert list(verdicts(output).values()) == ["ok"] * 9 + ["refused"]
    assert re.search(r"zero3 x 3, recomputed( +0.0e\+00){6}", output)


@pytest.mark.slow
def test_exact_fails_what_is_within_the_usual_tolerance():
    experiment = [*research("NearlyEqual"), "--updates=1", "device=cpu"]
    isotrain("verify", *experiment)
    assert "With 'ddp x 2'" in isotrain("verify", *experiment, "exact=true", code=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "experiment",
    [
        research("Normalised", "trainer.batch_size=10", "--fixed-micro-batch"),
        research("Queue", "optimizer=adam"),
        research("AssignsData"),
        research("Thaws"),
        research("Rescales", "trainer.ema_decay=0.5"),
        research("Net", *optimizer("Lookahead")),
        research("Net", *optimizer("ScheduleFree")),
    ],
    ids=["norms", "after_update", "data", "thaws", "rescales", "lookahead", "schedule-free"],
)
def test_sound_research_code_passes(experiment):
    output = isotrain("verify", *experiment, "--updates=1", "device=cpu")
    assert list(verdicts(output).values()).count("ok") >= 8
