"""fingerprints.jsonl: a checksum of each trained parameter after each update of an exact run."""

import json
from pathlib import Path

import torch
import torch.distributed as dist

from isotrain.launch.ranks import Ranks
from isotrain.sharding import Sharding
from isotrain.training.shards import trained


class Fingerprints:
    """The sum of a parameter's bits, wrapped to 32. Any flipped bit shows, and no cut does."""

    def __init__(self, file: Path, sharded: Sharding, ranks: Ranks, done: int) -> None:
        self._file, self._ranks = file, ranks
        self._shards = [s for s in trained(sharded) if ranks.rank == 0 or not s.replicated]
        everyones = {name for own in ranks.gather([s.name for s in self._shards]) for name in own}
        self._names = [name for name, _ in sharded.model.named_parameters() if name in everyones]
        self._places = torch.tensor([self._names.index(s.name) for s in self._shards]).long()
        if ranks.rank == 0 and file.exists():  # what follows the checkpoint is made again
            with file.open("r+b") as lines:
                whole = (line for line in lines if line.endswith(b"\n"))
                lines.truncate(sum(len(line) for line in whole if json.loads(line)["step"] <= done))

    def append(self, step: int) -> None:
        totals = torch.zeros(len(self._names), dtype=torch.int32)
        if self._shards:
            flats = (shard.values.detach().flatten() for shard in self._shards)
            words = (f.view(torch.int32 if f.itemsize > 2 else torch.int16) for f in flats)
            totals[self._places] = torch.stack([w.sum(dtype=torch.int32) for w in words]).cpu()
        if self._ranks.size > 1:
            dist.all_reduce(totals, group=self._ranks.group)
        if self._ranks.rank == 0:
            weights = dict(
                zip(self._names, (f"{n % 2**32:08x}" for n in totals.tolist()), strict=True)
            )
            with self._file.open("a") as lines:
                lines.write(json.dumps({"step": step, "weights": weights}) + "\n")
