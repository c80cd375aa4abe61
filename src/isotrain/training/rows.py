"""Outputs with a row for each sample, joined over micro-batches and ranks."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor

from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks

Rows = dict[str, Any]  # tensors or `Items`


class Items(list):
    """An output with one item of any kind for each sample. It moves like a tensor of rows."""

    ndim, requires_grad, dtype = 1, False, None

    def detach(self) -> "Items":
        return Items(recursively_apply(Tensor.detach, list(self)))

    def to(self, device: torch.device | str, copy: bool = True) -> "Items":
        return Items(copied(list(self), device))


def copied(value: Any, device: torch.device | str) -> Any:
    """With a copy of each tensor in its lists and dicts."""
    return recursively_apply(lambda tensor: tensor.detach().to(device, copy=True), value)


def rows_of(outputs: Mapping[str, Any]) -> Rows:
    wrapped = {name: Items(out) if isinstance(out, list) else out for name, out in outputs.items()}
    return {name: out.detach() for name, out in wrapped.items() if out.ndim}


def in_order(ranks: Ranks, mine: list[Rows]) -> list[Rows]:
    """The rows of all ranks' micro-batches, on the host. Number `j` is rank `j % size`'s."""
    # Copied, because pickling a view takes all of its base along.
    mine = [{name: out.to("cpu", copy=True) for name, out in one.items()} for one in mine]
    by_rank, size = ranks.gather(mine), ranks.size
    return [by_rank[i % size][i // size] for i in range(sum(map(len, by_rank)))]


def join(parts: list[Rows]) -> Rows:
    names = dict.fromkeys(name for one in parts for name in one)
    return {name: _stack(name, [one[name] for one in parts if name in one]) for name in names}


def cut(rows: Rows, part: slice) -> Rows:
    return rows_of({name: values[part] for name, values in rows.items()})


def corner(whole: Tensor, part: Tensor) -> Tensor:
    """The view of `whole` that has the shape of `part`, without the padding."""
    return whole[tuple(map(slice, part.shape))]


def _stack(name: str, parts: list) -> Any:
    """Rows of several sizes are padded at their ends: token ids with -100, all else with 0."""
    if any(isinstance(part, list) for part in parts):
        return Items(item for part in parts for item in part)
    if len({part.ndim for part in parts}) > 1:
        raise UserError(f"The output '{name}' has more axes in some micro-batches than in others.")
    shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
    is_id = dtype.is_signed and not (dtype.is_floating_point or dtype.is_complex or "mask" in name)
    whole = torch.full((sum(map(len, parts)), *shape), -100 if is_id else 0, dtype=dtype)
    for rows, part in zip(whole.split([len(part) for part in parts]), parts, strict=True):
        corner(rows, part).copy_(part)
    return whole.float() if dtype == torch.bfloat16 else whole
