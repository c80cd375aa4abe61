"""The library's process groups. Each holds sockets or a communicator, so all are reused."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist

from .torch_internals import group_timeout


@dataclass
class Lease:
    control: Any  # gloo, for messages between hosts
    data: Any
    holder: Callable[[], object]


# Each by the group that they were made from.
_channels: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()
_leases: WeakKeyDictionary[Any, list[Lease]] = WeakKeyDictionary()
_splits: WeakKeyDictionary[Any, dict[int, tuple[Any, Any]]] = WeakKeyDictionary()


def channels(group: Any, device: torch.device) -> list[Any]:
    """Three gloo groups, which all optimizers share. Their messages differ by tag."""
    if group not in _channels:
        _channels[group] = [_new_group(group, device, "gloo") for _ in range(3)]
    return _channels[group]


def lease(group: Any, device: torch.device, holder: object) -> Lease:
    """Collectives have no tags, so a pair of groups serves one holder for as long as that lives."""
    leases = _leases.setdefault(group, [])
    if leases:  # ranks collect their garbage at different times
        busy = torch.tensor([int(each.holder() is not None) for each in leases]).to(device)
        dist.all_reduce(busy, dist.ReduceOp.MAX, group)
        for each, is_busy in zip(leases, busy.tolist(), strict=True):
            if not is_busy:
                each.holder = ref(holder)
                return each
    leases.append(Lease(_new_group(group, device, "gloo"), _new_group(group, device), ref(holder)))
    return leases[-1]


def split(group: Any, device: torch.device, size: int) -> tuple[Any, Any]:
    """This rank's group of `size` neighbours, and the ranks that have its place in the others."""
    known = _splits.setdefault(group, {})
    if size not in known:
        ranks, rank = dist.get_process_group_ranks(group), dist.get_rank(group)
        within, across = ranks[rank - rank % size :][:size], ranks[rank % size :: size]
        known[size] = (
            _new_group(group, device, None, within),
            _new_group(group, device, None, across),
        )
    return known[size]


def _new_group(
    parent: Any, device: torch.device, backend: str | None = None, ranks: list[int] | None = None
) -> Any:
    with background_priority():
        return dist.new_group(
            ranks or dist.get_process_group_ranks(parent),
            timeout=group_timeout(parent, device),  # not inherited
            backend=backend or dist.get_backend(parent),
            use_local_synchronization=ranks is not None or parent is not dist.group.WORLD,
        )


@contextmanager
def background_priority() -> Iterator[None]:
    """On Linux, threads that start in here do not take the core from another when they wake.

    gloo's socket thread would otherwise interrupt a sender that holds the socket's lock, and spin
    on that lock for a whole time slice.
    """
    with ExitStack() as restore:
        with suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
