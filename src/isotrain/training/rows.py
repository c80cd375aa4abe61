"""Outputs with a row for each sample, joined over micro-batches and ranks."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor

from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks

Rows = dict[str, Any]  # tensors or `Items`
_PLACES = "#places"  # among the rows of a micro-batch that was sorted by length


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


def rows_of(outputs: Mapping[str, Any], places: Sequence[int] = ()) -> Rows:
    """The micro-batch's `places` travel with them, for `in_batch_order`."""
    wrapped = {name: Items(out) if isinstance(out, list) else out for name, out in outputs.items()}
    rows = {name: out.detach() for name, out in wrapped.items() if out.ndim}
    return rows | {_PLACES: torch.tensor(places)} if rows and places else rows


def in_order(ranks: Ranks, mine: list[Rows]) -> list[Rows]:
    """The rows of all ranks' micro-batches, on the host. Number `j` is rank `j % size`'s."""
    # Copied, because pickling a view takes all of its base along.
    mine = [{name: out.to("cpu", copy=True) for name, out in one.items()} for one in mine]
    by_rank, size = ranks.gather(mine), ranks.size
    return [by_rank[i % size][i // size] for i in range(sum(map(len, by_rank)))]


def join(parts: list[Rows]) -> Rows:
    names = dict.fromkeys(name for one in parts for name in one)
    return {name: _stack(name, [one[name] for one in parts if name in one]) for name in names}


def in_batch_order(joined: Rows) -> Rows:
    """Undo the sorting by length."""
    if _PLACES not in joined:
        return joined
    order, rows = joined[_PLACES].argsort(), {}
    for name, values in joined.items():
        if len(values) != len(order):
            raise UserError(
                f"The output '{name}' has {len(values)} rows for {len(order)} samples, so it "
                "cannot be put back in the batch's order. Give it a row for each sample, or set "
                "trainer.sort_by_length=false."
            )
        rows[name] = Items(values[i] for i in order) if isinstance(values, list) else values[order]
    del rows[_PLACES]
    return rows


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
