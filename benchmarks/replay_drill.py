"""Flip one bit of one weight at a random update, and see whether `isotrain replay` finds it.

    python -m benchmarks.replay_drill --runs 100

Each run and each replay has a random layout. The flip stands for a faulty GPU: it comes from the
environment, so the replay does not repeat it.
"""

import argparse
import functools
import json
import os
import random
import sys
import tempfile

import torch

from isotrain import build
from isotrain.config.compose import compose
from tests.checkpoint.lives import layout
from tests.harness import Command
from tests.toys import TINY

UPDATES = 12
LAYOUTS = [
    ("ddp", 1),
    ("ddp", 2),
    ("zero1", 2),
    ("zero2", 2),
    ("zero2", 3),
    ("zero3", 2),
    ("zero3", 3),
]


def faulty_loop(trainer):
    flip = json.loads(os.environ.get("FLIP", "{}"))
    for step, batch in trainer.batches():
        metrics = trainer.update(batch)
        if step == flip.get("step"):
            with trainer.shards() as shards:
                own = [shard.weight for shard in shards if shard.name == flip["name"]]
                # Under ddp every rank holds the weight. Under ZeRO, one of those with a part flips.
                holders = [bool(own)]
                if torch.distributed.is_initialized():
                    holders = [None] * torch.distributed.get_world_size()
                    torch.distributed.all_gather_object(holders, bool(own))
                rank = int(os.environ.get("RANK", "0"))
                if own and (
                    trainer.config.sharding.strategy == "ddp" or rank == holders.index(True)
                ):
                    bits = own[0].view(torch.int32)
                    bits[int(flip["place"] * len(bits))] ^= (1 << flip["bit"]) - (
                        flip["bit"] == 31
                    ) * 2**32
        trainer.report(metrics)


def drill(seed: int, folder: str) -> bool:
    rng = random.Random(seed)
    flip = {"step": rng.randint(1, UPDATES), "name": rng.choice(names())}
    flip |= {"place": rng.random(), "bit": rng.randrange(32)}
    first, second = rng.choice(LAYOUTS), rng.choice(LAYOUTS)
    run = [*TINY, "exact=true", "model.dropout=0.1", f"seed={seed}", "trainer.log_every=100"]
    run += [f"trainer.max_steps={UPDATES}", "loop=benchmarks.replay_drill.faulty_loop"]
    # A flip in the exponent may end the run, which is then replayed as far as it got.
    Command(
        "train", *run, *layout(*first), f"run_dir={folder}", env={"FLIP": json.dumps(flip)}
    ).wait()
    result = Command("replay", folder, *layout(*second)).wait()
    found = result.code == 1 and f"update {flip['step']}, in {flip['name']} (1 of" in result.output
    print("found " if found else f"{result.output}\nMISSED", flip, first, second, flush=True)
    return found


@functools.cache
def names() -> list[str]:
    model = build.model(compose(TINY), {"vocab_size": 256, "seq_len": 16})
    return [name for name, _ in model.named_parameters()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as scratch:
        located = sum(drill(seed, f"{scratch}/{seed}") for seed in range(runs))
    print(f"{located} of {runs} flips were located, each at its update and in its parameter.")
    sys.exit(located < runs)
