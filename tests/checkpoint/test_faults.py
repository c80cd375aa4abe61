import json
import os
import shlex
import signal

import psutil
import pytest

from benchmarks.drill import drill
from tests.checkpoint.lives import (
    TRAIN,
    assert_bit_for_bit,
    layout,
    paused_before,
    saved_steps,
    snapshot,
    stop_after,
)
from tests.harness import isotrain, summary
from tests.zero.cuts import flip_bit

pytestmark = pytest.mark.slow


def paused(stopped, *overrides):
    """The stopped run, resumed and then held before update 5."""
    return paused_before(5, stopped.parent / "pause", "resume", stopped, *overrides)


@pytest.mark.parametrize(
    ("number", "send"),
    # A terminal signals the whole process group; a scheduler may signal only the parent.
    [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.killpg), (signal.SIGUSR1, os.kill)],
)
def test_a_signal_finishes_the_update_saves_and_says_how_to_go_on(stopped, unbroken, number, send):
    stopped = stopped.rename(stopped.with_name("it's stopped"))
    running = paused(stopped)
    send(running.pid, number)
    running.until(lambda: "Stopping after this update" in running.output)
    (stopped.parent / "pause").unlink()
    result = running.wait()
    assert result.code == 128 + number and "Traceback" not in result.output
    assert (summary(stopped)["status"], summary(stopped)["step"]) == ("interrupted", 5)
    assert saved_steps(stopped)[-1] == 5
    arguments = shlex.split(result.output.partition("To go on: isotrain ")[2])
    assert arguments == ["resume", str(stopped)]
    if number == signal.SIGINT:
        isotrain(*arguments)
        assert_bit_for_bit(stopped, unbroken)


@pytest.mark.parametrize("impatience", ["a second Ctrl-C", "checkpoint.grace_period=0.2"])
def test_a_run_that_is_slow_to_stop_is_ended_without_a_save(stopped, impatience):
    running = paused(stopped, *[impatience][: "=" in impatience])
    workers = psutil.Process(running.pid).children()
    running.until(lambda: (stopped / "checkpoints/step-00000004").exists())
    os.killpg(running.pid, signal.SIGINT)
    running.until(lambda: "Stopping after this update" in running.output)
    if "=" not in impatience:
        os.killpg(running.pid, signal.SIGINT)
    result = running.wait(timeout=60)
    assert result.code == 128 + signal.SIGINT and "isotrain resume" in result.output
    assert summary(stopped)["status"] == "interrupted" and saved_steps(stopped)[-1] == 4
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)


def test_a_signal_in_a_jobs_last_update_ends_the_multirun(tmp_path):
    stop_after(6, *TRAIN, "-m", "seed=0,1", f"hydra.sweep.dir={tmp_path}")
    assert summary(tmp_path / "0")["status"] == "finished"
    assert not (tmp_path / "1").exists()


def test_a_second_command_is_refused_and_the_first_is_undisturbed(stopped, unbroken):
    running = paused(stopped)
    assert "is in use" in isotrain(*TRAIN, f"run_dir={stopped}", code=1)
    (stopped.parent / "pause").unlink()
    assert running.wait().code == 0
    assert_bit_for_bit(stopped, unbroken)


def test_damaged_and_partial_checkpoints_are_named_and_passed_over(stopped, unbroken):
    flip_bit(stopped / "checkpoints/step-00000003/rank-00001.safetensors")
    (stopped / "checkpoints/step-00000004.partial").mkdir()
    output = isotrain("resume", stopped)
    assert "step-00000003 is damaged: rank-00001.safetensors fails its checksum" in output
    assert "step-00000004.partial" in output and "resuming after update 2" in output
    assert_bit_for_bit(stopped, unbroken)
    assert saved_steps(stopped) == [4, 6]


def test_a_run_with_no_checkpoint_that_it_can_read_refuses_and_deletes_nothing(stopped):
    os.truncate(stopped / "checkpoints/step-00000002/rank-00000.safetensors", 100)
    manifest = stopped / "checkpoints/step-00000003/manifest.json"
    newer = json.dumps(json.loads(manifest.read_text()) | {"format_version": 2})
    for text, message in [("{", "No checkpoint of"), (newer, "format version 2, which is newer")]:
        manifest.write_text(text)
        before = snapshot(stopped)
        output = isotrain("resume", stopped, code=1)
        assert message in output and "Traceback" not in output
        assert snapshot(stopped) == before


def test_a_write_that_fails_on_one_rank_leaves_the_last_good_checkpoint(stopped, unbroken):
    full = {"AT_UPDATE_5": "fill the disk"}
    output = isotrain("resume", stopped, "checkpoint.keep=1", env=full, code=1)
    assert "Rank 1 could not save the checkpoint" in output and "Traceback" not in output
    assert summary(stopped)["status"] == "failed" and saved_steps(stopped) == [3, 4]
    isotrain("resume", stopped)
    assert_bit_for_bit(stopped, unbroken)


def test_a_folder_with_other_files_is_not_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("mine: true\n")
    before = snapshot(tmp_path)
    assert "holds other files" in isotrain(*TRAIN, *layout("ddp", 1), f"run_dir={tmp_path}", code=1)
    assert snapshot(tmp_path) == before


def test_a_short_drill(tmp_path):
    assert drill(tmp_path, kills=4, seed=0) == []
