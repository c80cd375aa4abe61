"""The part of a parameter that one rank owns, described without reference to any layout."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Shard:
    name: str  # as in `model.named_parameters()`
    shape: tuple[int, ...]  # of the whole parameter
    offset: int  # of the first element held, in the parameter's logical order
    values: Tensor  # live; the tensor that the inner optimizer steps and keys its state by
    replicated: bool = False  # every rank holds this same shard, as under DDP
    replica: int = 0  # with `group_size`, this rank's group. Count or save only those of group 0.
