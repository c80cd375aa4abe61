"""Time and memory of `batch_loss` at a large batch, beside a plain loop on the whole batch.

python -m benchmarks.batch_loss [--batch 4096] [--micro 256] [--updates 4]
"""

import argparse
import os
import resource
import statistics
import sys
import time

import psutil
import torch

from isotrain import build
from isotrain.config.compose import compose
from isotrain.launch.ranks import Ranks
from isotrain.training.batches import MicroBatch
from isotrain.training.update import update
from tests.harness import ROOT, on_ranks

EXAMPLE = ROOT / "examples/contrastive"


def measure(batch: int, micro: int | None, updates: int) -> tuple[float, float, float]:
    """CPU seconds of an update, MiB that updates add, and the last loss. No `micro`: plain."""
    sys.path.append(str(EXAMPLE))
    overrides = ["experiment=contrastive", "scheduler=constant", "scheduler.warmup_steps=0"]
    overrides += [f"trainer.batch_size={batch}", f"trainer.micro_batch_size={micro or batch}"]
    config = compose(overrides, str(EXAMPLE / "conf"))
    data, size = build.data(config), micro or batch
    samples = [data.train[index % len(data.train)] for index in range(batch)]
    parts = [
        MicroBatch(data.collate(samples[i : i + size]), size, 0) for i in range(0, batch, size)
    ]
    if micro:
        state = build.train_state(config, {}, Ranks("cpu", 600))
    else:
        model = build.model(config, {})
        optimizer = build.optimizer_factory(config)(build.groups(config, model))
    before, seconds = psutil.Process().memory_info().rss, []
    for step in range(1, updates + 1):
        start = time.process_time()
        if micro:
            loss = update(state, step, parts).metrics["loss"]
        else:
            (whole := model.batch_loss(model(parts[0].batch))["loss"]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            loss = whole.item()
        seconds.append(time.process_time() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return statistics.median(seconds[1:]), (peak - before) / 2**20, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--micro", type=int, default=256)
    parser.add_argument("--updates", type=int, default=4)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # else Accelerate gives more to the trainer alone
    cases = {"Plain PyTorch": None, "One micro-batch": args.batch}
    cases[f"Micro-batches of {args.micro}"] = args.micro
    print("| | Time / plain | Added memory, MiB | Last loss |\n|---|---|---|---|")
    plain = None
    for name, micro in cases.items():
        [(seconds, memory, loss)] = on_ranks(
            measure, 1, args.batch, micro, args.updates, timeout=900
        )
        plain = plain or seconds
        print(f"| {name} | {seconds / plain:.2f} | {memory:,.0f} | {loss:.5f} |", flush=True)


if __name__ == "__main__":
    main()
