"""Time a checkpoint against a plain synced copy of the same bytes.

python -m benchmarks.save [--processes 2] [--layers 8] [--width 768] [--folder DIR]
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from isotrain import checkpoint
from isotrain.models.gpt import GPT
from isotrain.zero import ZeroOptimizer
from tests.harness import on_ranks


def synced_copy(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    with target.open("rb") as file:
        os.fsync(file.fileno())


def measure(folder: Path, layers: int, width: int, repeats: int) -> tuple[int, dict[str, list]]:
    rank, seconds = dist.get_rank(), defaultdict(list)
    model = GPT(vocab_size=256, layers=layers, heads=width // 64, width=width)
    optimizer = ZeroOptimizer(model, torch.optim.AdamW, stage=2)
    tokens = torch.randint(256, (1, 8))
    model({"tokens": tokens, "targets": tokens})["loss"].backward()
    optimizer.step()
    state = checkpoint.State(model, optimizer.inner, optimizer.shards())

    def timed(name: str, action: Callable[..., object], *args: object, alone: bool = False) -> None:
        dist.barrier()
        start = time.perf_counter()
        if rank == 0 or not alone:
            action(*args)
        dist.barrier()
        seconds[name].append(time.perf_counter() - start)

    for repeat in range(repeats):
        run_dir = folder / str(repeat)
        saved = run_dir / "checkpoints/step-00000001"
        timed("save", checkpoint.Checkpoints(run_dir, keep=1).save, 1, state, {})
        later = checkpoint.Checkpoints(run_dir / "background", keep=1, background=True)
        later.save(0, state, {})  # the first also allocates the copy
        later.wait()
        timed("the stall of a save in the background", later.save, 1, state, {})
        later.wait()
        own = saved / f"rank-{rank:05d}.safetensors"
        timed("copy and sync, each rank its own file", synced_copy, own, run_dir / own.name)
        timed("verify the checksums", checkpoint.find_checkpoint, run_dir, alone=True)
        timed("load", checkpoint.load, saved, state)
        timed("export", checkpoint.export, saved, run_dir / "model.safetensors", alone=True)
        size = sum(path.stat().st_size for path in saved.iterdir())
        dist.barrier()
        if rank == 0:
            shutil.rmtree(run_dir)
            os.sync()
    return size, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", default=".", help="a place on the disk to measure")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        settings = (Path(folder).resolve(), args.layers, args.width, args.repeats)
        size, seconds = on_ranks(measure, args.processes, *settings, timeout=3600)[0]
    print(f"{size / 2**20:.0f} MiB, {args.processes} process(es), {psutil.cpu_count()} cores")
    print(f"\n| Step | Median of {args.repeats} | Range |\n|---|---|---|")
    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"| {name} | {median:.2f} s | {min(times):.2f} to {max(times):.2f} s |")


if __name__ == "__main__":
    main()
