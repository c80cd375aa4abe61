"""This process's place among the ranks, and the small agreements that they make on the host."""

import atexit
import os
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, InitProcessGroupKwargs

from isotrain.zero.groups import background_priority


def _let_gloo_finish() -> None:
    """Its threads take the GIL to free the last message, and abort if Python is shutting down.

    Destroying the group would join them, but can hang once a peer is lost.
    """
    time.sleep(0.2)


def _join_this_round(backend: str, limit: timedelta) -> None:
    """torchrun keeps its store over a restart, and with it the addresses of ranks that are gone."""
    restart, shared = (os.getenv(f"TORCHELASTIC_{n}") for n in ("RESTART_COUNT", "USE_AGENT_STORE"))
    if restart != "0" and shared == "True" and os.environ["WORLD_SIZE"] != "1":
        store, rank, size = next(dist.rendezvous("env://", timeout=limit))
        dist.init_process_group(
            backend, None, limit, size, rank, dist.PrefixStore(f"{restart}", store)
        )


class Ranks:
    def __init__(self, device: str, timeout: float, rendezvous: str | None = None) -> None:
        # They would override the config, and have been checked against it.
        for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
            if name != "ACCELERATE_CPU_AFFINITY":
                del os.environ[name]
        limit = timedelta(seconds=timeout)
        backend = "nccl" if device == "cuda" else "gloo"
        if "TORCHELASTIC_RUN_ID" in os.environ and not dist.is_initialized():
            _join_this_round(backend, limit)
        processes = InitProcessGroupKwargs(backend, rendezvous, limit)
        # Buffers are reconciled by `Buffers`, alike on every strategy.
        ddp = DistributedDataParallelKwargs(
            broadcast_buffers=False, find_unused_parameters=True, gradient_as_bucket_view=True
        )
        handlers = [ddp, processes] if "RANK" in os.environ else [ddp]
        self.accelerator = Accelerator(cpu=device == "cpu", kwargs_handlers=handlers)
        self.rank: int = self.accelerator.process_index
        self.size: int = self.accelerator.num_processes
        # Accelerate says cpu:0, which is unequal to cpu and would make every `.to` a copy.
        self.device: torch.device = (
            torch.device("cpu") if device == "cpu" else self.accelerator.device
        )
        if self.size != int(os.environ.get("WORLD_SIZE", 1)):
            raise RuntimeError(f"{os.environ['WORLD_SIZE']} ranks started; {self.size} joined.")
        # A group of its own never waits for the GPU, nor interleaves with a strategy's messages.
        self.group: Any = None
        if self.size > 1:
            with background_priority():
                self.group = dist.new_group(backend="gloo", timeout=limit)
            atexit.unregister(_let_gloo_finish)  # once for all the runs of a process
            atexit.register(_let_gloo_finish)
        self._names: list[str] = []

    @classmethod
    def alone(cls) -> "Ranks":
        """One CPU rank without Accelerate, whose state a process can set only once."""
        ranks = cls.__new__(cls)
        ranks.rank, ranks.size, ranks.device, ranks.group = 0, 1, torch.device("cpu"), None
        return ranks

    def sum(self, values: Mapping[str, float]) -> dict[str, float]:
        """Add named numbers over all ranks. A name may be missing on some of them."""
        if self.size == 1:
            return dict(values)
        while True:
            rows = [(values.get(name, 0.0), name in values) for name in self._names]
            news = not values.keys() <= set(self._names)
            totals = torch.tensor([*rows, (0.0, news)], dtype=torch.float64)
            dist.all_reduce(totals, group=self.group)
            *sums, (_, any_news) = totals.tolist()
            if not any_news:
                pairs = zip(self._names, sums, strict=True)
                return {name: total for name, (total, present) in pairs if present}
            self._names = sorted(set(self._names).union(*self.gather(list(values))))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values
