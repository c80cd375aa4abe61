"""Several short samples in one row, so that little of a batch is padding."""

import bisect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from isotrain.data.base import IGNORE, fingerprint
from isotrain.data.contract import Data
from isotrain.data.readers.files import log


class Packed:
    """Rows of whole samples, each a list. They are the same for every seed and epoch."""

    def __init__(self, samples: Any, seq_len: int) -> None:
        rows = _best_fit(samples.lengths.tolist(), seq_len)
        self.samples, self.order = samples, np.argsort(rows, kind="stable")
        self.starts = np.concatenate([[0], np.bincount(rows).cumsum()])
        self.lengths = np.bincount(rows, samples.lengths).astype(np.int64)
        self.fill = self.lengths.sum() / (len(self) * seq_len)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> list:
        row = range(len(self))[index]
        return [self.samples[i] for i in self.order[self.starts[row] : self.starts[row + 1]]]


def _best_fit(lengths: list[int], room: int) -> np.ndarray:
    """Each sample's row: the fullest that it fits. In random order, as files are often sorted."""
    rows, count = np.empty(len(lengths), np.int64), 0
    open_rows: dict[int, list[int]] = {}  # by the room that is left
    rooms: list[int] = []  # those keys, sorted
    for index in np.random.RandomState(0).permutation(len(lengths)).tolist():
        if (place := bisect.bisect_left(rooms, lengths[index])) == len(rooms):
            left, row, count = room, count, count + 1
        else:
            row = open_rows[left := rooms[place]].pop()
            if not open_rows[left]:
                del open_rows[rooms.pop(place)]
        rows[index], left = row, left - lengths[index]
        if left not in open_rows:
            bisect.insort(rooms, left)
        open_rows.setdefault(left, []).append(row)
    return rows


def packed(data: Data) -> Data:
    """The same samples and splits. The test split stays unpacked, for one output per sample."""
    seq_len = data.info["seq_len"]
    train = Packed(data.train, seq_len)
    log.info(f"Packed {len(data.train):,} samples into {len(train):,} rows, {train.fill:.0%} full.")
    return replace(
        data,
        train=train,
        val=data.val and Packed(data.val, seq_len),
        collate=partial(collate, unpacked=data.collate, pad_id=data.info["pad_id"]),
        fingerprint=fingerprint(data.fingerprint, "packed", seq_len),
    )


def collate(rows: list, unpacked: Callable[[list], dict], pad_id: int) -> dict[str, torch.Tensor]:
    """`position_ids` are 0 where a sample begins, and in the padding."""
    if not any(isinstance(row, list) for row in rows):
        return unpacked(rows)
    joined = []
    for row in rows:
        parts = [unpacked([sample]) for sample in (row if isinstance(row, list) else [row])]
        for part in parts:
            part["position_ids"] = torch.arange(part["tokens"].size(1))[None]
        joined.append({name: torch.cat([part[name][0] for part in parts]) for name in parts[0]})
    return pad(joined, pad_id)


def pad(samples: list[dict[str, torch.Tensor]], pad_id: int) -> dict[str, torch.Tensor]:
    """On the right, where a causal model cannot see it."""
    values = {"tokens": pad_id, "targets": IGNORE, "position_ids": 0}
    return {n: pad_sequence([sample[n] for sample in samples], True, values[n]) for n in samples[0]}
