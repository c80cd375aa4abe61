"""The share of padding with trainer.sort_by_length and without, at a batch of 32.

python benchmarks/padding.py
"""

import random

from isotrain.training.batches import Batches


class Chats(list):
    """Each sample is its own length."""

    @property
    def lengths(self) -> list[int]:
        return self


def measure(chats: Chats, size: int, sort_by_length: bool) -> str:
    batches = Batches(chats, list, 32, size, seed=0, sort_by_length=sort_by_length)
    passes = [micro.batch for update in range(batches.per_epoch) for micro in batches[update]]
    padding = 1 - sum(chats) / sum(len(lengths) * max(lengths) for lengths in passes)
    return f"{padding:.0%} in {len(passes) / batches.per_epoch:.1f} passes"


if __name__ == "__main__":
    rng = random.Random(0)
    chats = Chats(min(512, 8 + int(rng.lognormvariate(5, 0.8))) for _ in range(3200))
    print("| `micro_batch_size` | Unsorted | Sorted |\n|--:|---|---|")
    for size in 4, 8, 32:
        print(f"| {size} | {measure(chats, size, False)} | {measure(chats, size, True)} |")
