"""A run goes on from its mirror, on a folder and on an S3 server on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import fsspec
import pytest

from isotrain.runs.saver import Saver
from tests.checkpoint.lives import TRAIN, assert_bit_for_bit, layout, paused_before, snapshot
from tests.harness import Command, free_port, isotrain, needs_package, summary
from tests.steering.models import steered

RUN = [*TRAIN, *layout("zero2", 2)]
SECRET = "not-a-real-secret-4711"


def steps_in(mirror):
    return sorted(int(path.parent.name[5:]) for path in mirror.glob("checkpoints/*/manifest.json"))


@pytest.mark.slow
def test_a_wiped_run_goes_on_from_its_mirror_which_is_pruned_alike(tmp_path, unbroken):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    command = [*RUN, f"run_dir={run}", f"checkpoint.mirror=file://{mirror}"]
    running = paused_before(5, tmp_path / "pause", *command)
    running.until(lambda: 4 in steps_in(mirror))
    running.kill()
    shutil.rmtree(run)

    before = snapshot(mirror)
    assert "cannot go on with" in isotrain(*command, "seed=1", code=1)
    assert "holds another run" in isotrain("resume", unbroken, command[-1], code=1)
    assert not (run / "config.yaml").exists() and steps_in(mirror)[-1] == 4
    assert all(path.read_bytes() == before[path] for path in mirror.glob("checkpoints/*/*"))

    elsewhere = {"ISOTRAIN_CACHE": str(tmp_path / "empty")}
    assert "resuming after update 4" in isotrain(*command, env=elsewhere)
    assert_bit_for_bit(run, unbroken)
    assert_bit_for_bit(mirror, unbroken)
    assert steps_in(mirror) == steps_in(run) == [4, 6]


@pytest.mark.slow
def test_a_folder_that_is_behind_its_mirror_catches_up(tmp_path):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    command = ["train", *steered("Scripted"), f"run_dir={run}", f"checkpoint.mirror={mirror}"]
    isotrain(*command, "trainer.pause_at=2")
    output = isotrain("resume", f"file://{mirror}", "trainer.pause_at=4", f"run_dir={tmp_path}/b")
    assert "resuming after update 2" in output
    assert "resuming after update 4" in isotrain(*command)
    assert summary(mirror)["id"] == summary(tmp_path / "b")["id"] == summary(run)["id"]


def test_a_place_with_other_files_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    command = [*TRAIN, f"run_dir={tmp_path}/run", f"checkpoint.mirror={tmp_path}"]
    assert "holds other files (notes.txt)" in isotrain(*command, code=1)
    assert "holds other files" in isotrain("resume", f"file://{tmp_path}", code=1)
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_saving_by_the_clock_changes_no_bit(tmp_path, unbroken):
    always = ["checkpoint.every=100", "checkpoint.keep=9", "checkpoint.every_minutes=1e-9"]
    isotrain(*RUN, *always, f"run_dir={tmp_path}/a")
    assert steps_in(tmp_path / "a") == [1, 2, 3, 4, 5, 6]
    assert_bit_for_bit(tmp_path / "a", unbroken)


def test_the_clock_is_asked_seldom_and_in_time():
    """Each update takes a quarter of a second, so a minute is up at update 240."""
    saver, asked = Saver.__new__(Saver), []
    ranks = SimpleNamespace(gather=lambda _: asked.append(step) or [step / 4])
    config = SimpleNamespace(checkpoint=SimpleNamespace(every_minutes=1))
    saver._job, saver._state = SimpleNamespace(config=config), SimpleNamespace(ranks=ranks)
    saver.latest, saver._saved_at, saver._next_look = None, 0, 0
    step = 1
    while not saver._time_is_up(step):
        step += 1
    assert step == 240 and len(asked) == 13


class Line:
    """Carries connections to a port on loopback. It can cut uploads off, or fall silent."""

    def __init__(self, port):
        self.server, self.target = socket.create_server(("127.0.0.1", 0)), ("127.0.0.1", port)
        self.cuts, self.silent = 0, False
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self.server.accept()[0], socket.create_connection(self.target)
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self.carry, args=pair, daemon=True).start()

    def carry(self, source, target):
        uploading = False
        with contextlib.suppress(OSError), source, target:
            while data := source.recv(4096):
                if uploading and self.cuts:
                    self.cuts -= 1
                    target.sendall(data[:100])
                    break
                uploading = data.startswith(b"PUT") and b"rank-" in data[:200]
                if not self.silent:
                    target.sendall(data)
            for end in (source, target):
                end.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def s3(tmp_path):
    port = free_port()
    server = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(server, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(600):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            line = Line(port)
            env = {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{line.server.getsockname()[1]}",
                "AWS_ACCESS_KEY_ID": "test",
                "AWS_SECRET_ACCESS_KEY": SECRET,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": str(tmp_path / "none"),
                "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
                "AWS_MAX_ATTEMPTS": "1",
                "NO_PROXY": "127.0.0.1",
            }
            with pytest.MonkeyPatch.context() as patch, line.server:
                for name, value in env.items():
                    patch.setenv(name, value)
                store = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
                store.mkdir("runs")
                yield store, line
        finally:
            process.kill()


@pytest.mark.slow
@needs_package("moto")
def test_uploads_that_are_cut_off_and_a_store_that_falls_silent(tmp_path, unbroken, s3):
    (store, line), run = s3, tmp_path / "run"
    command = [*RUN, f"run_dir={run}", "checkpoint.mirror=s3://runs/a"]
    line.cuts = 7  # more than s3fs tries by itself
    running = paused_before(5, pause := tmp_path / "pause", *command, "checkpoint.grace_period=8")
    running.until(lambda: store.exists("runs/a/checkpoints/step-00000004/manifest.json"))
    assert line.cuts == 0

    line.silent = True
    pause.unlink()
    result = running.wait()
    assert result.code == 1 and "is behind the run" in result.output
    assert_bit_for_bit(run, unbroken)
    assert not any(SECRET.encode() in (content or b"") for content in snapshot(run).values())

    line.silent = False
    assert "is finished" in isotrain("resume", run)
    assert not store.exists("runs/a/checkpoints/step-00000002")
    longer = ["resume", "s3://runs/a", "trainer.max_steps=7", f"run_dir={tmp_path}/b"]
    assert "resuming after update 6" in Command(*longer).wait().output
    assert store.cat("runs/a/model.safetensors") == (tmp_path / "b/model.safetensors").read_bytes()
