"""What the trainer adds to a bare loop: per update, and before the first one.

python benchmarks/trainer_overhead.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise, product
from pathlib import Path

import torch

from isotrain.commands.train import run
from isotrain.config.compose import compose
from isotrain.models.gpt import GPT
from isotrain.optim import param_groups
from isotrain.zero import ZeroOptimizer

ROOT = Path(__file__).resolve().parent.parent
UPDATES = {96: 300, 256: 60}  # by the model's width
STARTS = 9
LAYOUTS = {"1 process": "sharding=ddp", "2 processes": "sharding=zero"}
BARE_START = """
import torch
from accelerate import Accelerator
accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(8, 8)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
accelerator.backward(model(torch.ones(8)).sum())
optimizer.step()
print("step 1/1", flush=True)
"""


class BareLoop:
    """The same model, micro-batches and optimizer, on a batch that is already in memory."""

    def __init__(self, arguments: dict) -> None:
        size = int(os.environ.get("WORLD_SIZE", 1))
        self.model = GPT(**arguments)
        self.optimizer = torch.optim.AdamW(param_groups(self.model), fused=True)
        if size > 1:
            self.optimizer = ZeroOptimizer(self.model, self.optimizer)
        tokens = torch.randint(arguments["vocab_size"], (4 // size, 8, 64))
        self.batches = [{"tokens": micro, "targets": micro} for micro in tokens]

    def update(self) -> None:
        for batch in self.batches:
            (self.model(batch)["loss"] / 2048).backward()
        if isinstance(self.optimizer, ZeroOptimizer):
            self.optimizer.clip_grad_norm_(1.0)
        else:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


class Interleaved(GPT):
    """Takes one update of the bare loop before each of the trainer's, so that noise hits both."""

    def __init__(self, vocab_size: int, **sizes: int) -> None:
        super().__init__(vocab_size, **sizes)
        self.updates = UPDATES[sizes["width"]]
        self.bare, self.marks = BareLoop({"vocab_size": vocab_size, **sizes}), []

    def on_update(self, step: int) -> None:
        began = time.perf_counter()
        self.bare.update()
        self.marks.append((began, time.perf_counter()))
        if step == self.updates and os.environ.get("RANK", "0") == "0":
            pairs = list(pairwise(self.marks))[10:]
            ours = statistics.median(later - end for (_, end), (later, _) in pairs)
            ratio = statistics.median((c - b) / (b - a) for (a, b), (c, _) in pairs)
            print(f"RESULT update: {ours * 1e3:.1f} ms, {ratio:.3f} of the bare loop's")


def seconds_to_first_update(*arguments: object, cwd: str) -> float:
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], cwd=cwd, stdout=subprocess.PIPE) as process:
        next(line for line in process.stdout if line.startswith(b"step 1/"))
        seconds = time.perf_counter() - began
        process.stdout.read()
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        common = ["logger=none", "device=cpu", "data.val_fraction=0"]
        for width, (name, layout) in product(UPDATES, LAYOUTS.items()):
            print(f"RESULT width {width}, {name}", flush=True)
            timed = ["model._target_=__main__.Interleaved", f"model.width={width}"]
            timed += [f"trainer.max_steps={UPDATES[width]}", f"run_dir={scratch}/{width} {name}"]
            run(compose([*common, layout, *timed]))

        commands = {"bare script": ["-c", BARE_START]} | {
            name: [ROOT / "train.py", *common, layout, "trainer.max_steps=1"]
            for name, layout in LAYOUTS.items()
        }
        rounds = [
            [seconds_to_first_update(*command, cwd=scratch) for command in commands.values()]
            for _ in range(STARTS)
        ]
        medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
        for name, seconds in zip(commands, medians, strict=True):
            print(f"RESULT start, {name}: {seconds:.2f} s, {seconds / medians[0]:.2f} of the bare")


if __name__ == "__main__":
    main()
