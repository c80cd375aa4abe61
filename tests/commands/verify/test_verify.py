import re

from tests.harness import isotrain
from tests.toys import TINY, toy


def verdicts(output):
    return dict(re.findall(r"^(\S.{25}).*  (ok|DIFFERS|refused)", output, re.MULTILINE))


def test_a_sound_model_passes_on_every_layout():
    output = isotrain("verify", *TINY, "model.dropout=0.1", "device=cpu", "--updates=2")
    assert list(verdicts(output).values()) == ["ok"] * 9


def test_a_mean_per_micro_batch_is_caught_even_under_dropout():
    output = isotrain("verify", *toy("Mean", dropout=0.1), "--updates=1", code=1)
    assert list(verdicts(output).values()) == ["DIFFERS"] + ["ok"] * 8
    assert "the first parameter that differs is blocks.0.0.weight" in output
    assert "Does the model return a mean?" in output


def test_unseeded_randomness_is_caught():
    output = isotrain("verify", *toy("Unseeded"), "--updates=1", code=1)
    assert set(verdicts(output).values()) == {"DIFFERS"}
    assert "generator of its own" in output


def test_a_layout_that_crashes_is_not_taken_for_one_that_refuses():
    output = isotrain("verify", *toy("CrashesOnThree"), "--updates=1", code=1)
    assert "The layout 'zero2 x 3' does not run" in output
