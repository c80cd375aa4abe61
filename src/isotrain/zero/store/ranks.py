"""Ranks that do a task together, and all hear of the first failure."""

import errno
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from .files import StoreError

T = TypeVar("T")


class Ranks:
    """The processes that do a task together: a group, the default group, or this one alone."""

    def __init__(self, group: ProcessGroup | None, task: str) -> None:
        self.group, self.task = group, task
        self.rank = dist.get_rank(group) if dist.is_initialized() else 0
        self.size = dist.get_world_size(group) if dist.is_initialized() else 1

    def each(self, action: Callable[[], T]) -> list[T]:
        """Run an action on every rank, and list the results or raise the first error."""
        result = cause = message = None
        try:
            result = action()
        except StoreError as error:
            message = str(error)
        except Exception as error:
            cause, message = error, self._explain(error)
        outcomes: list[Any] = (
            self._share((result, message)) if self.size > 1 else [(result, message)]
        )
        for _, message in outcomes:
            if message:
                raise StoreError(message) from cause
        return [result for result, _ in outcomes]

    def local(self, action: Callable[[], T]) -> T:
        """Like `each`, but the result stays on its rank."""
        results: list[T] = []
        self.each(lambda: results.append(action()))
        return results[0]

    def first(self, action: Callable[[], Any]) -> Any:
        """Run an action on rank 0, and give every rank its result or its error."""
        return self.each(action if self.rank == 0 else lambda: None)[0]

    def check_sees(self, sees: Callable[[], bool], what: str) -> None:
        def look() -> None:
            if not sees():
                raise StoreError(
                    f"Rank {self.rank} does not see {what}. "
                    "Checkpoints need a disk that all ranks share, under the same path."
                )

        self.each(look)

    def _share(self, outcome: tuple[Any, Any]) -> list[Any]:
        """Mostly no rank has news, or only the first. Then each sends and gets one number."""
        has_news = any(part is not None for part in outcome)
        device = "cuda" if dist.get_backend(self.group) == "nccl" else "cpu"
        last = torch.tensor(self.rank if has_news else -1, device=device)
        dist.all_reduce(last, dist.ReduceOp.MAX, self.group)
        outcomes, first = [(None, None)] * self.size, [outcome]
        if last > 0:
            dist.all_gather_object(outcomes, outcome, self.group)
        elif last == 0:
            dist.broadcast_object_list(first, group=self.group, group_src=0)
            outcomes[0] = first[0]
        return outcomes

    def _explain(self, error: Exception) -> str:
        who = f"Rank {self.rank} could not" if self.size > 1 else "Could not"
        if not isinstance(error, OSError):
            return f"{who} {self.task}: {type(error).__name__}: {error}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return (
                f"{who} {self.task}: the disk is full ({error.strerror}). "
                "Earlier checkpoints are intact; free some space and resume."
            )
        return f"{who} {self.task}: {error}"
