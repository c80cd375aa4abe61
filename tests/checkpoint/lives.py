"""Runs that stop where a test wants them to, without becoming another experiment."""

import os
import resource
import signal
import time
from pathlib import Path

from safetensors.torch import load_file

from isotrain.models.gpt import GPT
from tests.harness import Command, curve, isotrain, summary
from tests.toys import TINY, Net

TRAIN = [
    *("train", *TINY, "model._target_=tests.checkpoint.lives.PausingGPT", "model.dropout=0.1"),
    *("model.tie_embeddings=true", "trainer.ema_decay=0.8", "checkpoint.every=2", "device=cpu"),
]


def layout(name, processes):
    """Overrides for "ddp", "fsdp", or "zero1" to "zero3"."""
    zero = ["sharding=zero", f"sharding.stage={name[-1]}", "sharding.chunk_size=2KiB"]
    return [*(zero if "zero" in name else [f"sharding={name}"]), f"num_processes={processes}"]


class Pausing:
    """Before the update that the environment names, the last rank does as it says."""

    def on_update(self, step):
        last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        action = last and os.environ.get(f"AT_UPDATE_{step}")
        if action == "stop":
            os.kill(os.getpid(), signal.SIGUSR1)
        elif action == "raise":
            raise KeyError("a bug of the user's")
        elif action == "fill the disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        elif action:
            (pause := Path(action)).touch()
            while pause.exists():
                time.sleep(0.01)


class PausingGPT(Pausing, GPT):
    pass


class PausingNet(Pausing, Net):
    pass


def stop_after(step, *command):
    return isotrain(*command, env={f"AT_UPDATE_{step}": "stop"}, code=128 + signal.SIGUSR1)


def paused_before(step, pause, *command):
    """A command that waits before an update, until the file `pause` is removed."""
    running = Command(*command, env={f"AT_UPDATE_{step}": str(pause)})
    running.until(pause.exists)
    return running


def saved_steps(run_dir):
    return sorted(
        int(path.name.removeprefix("step-")) for path in run_dir.glob("checkpoints/step-*")
    )


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def weights(run_dir):
    return load_file(run_dir / "model.safetensors")


def assert_bit_for_bit(run_dir, unbroken):
    assert summary(run_dir)["status"] == "finished"
    for name in ("train/loss", "grad_norm", "lr", "val/loss", "loss_scale", "skipped_updates"):
        assert curve(run_dir, name) == curve(unbroken, name), name
    lines = [(run / "metrics.jsonl").read_text().count("\n") for run in (run_dir, unbroken)]
    assert lines[0] == lines[1]
    files = [(run / "model.safetensors").read_bytes() for run in (run_dir, unbroken)]
    assert files[0] == files[1]
