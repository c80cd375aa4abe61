"""An awkward model, cut into shards in each way that a strategy does, with no strategy involved."""

import contextlib
import itertools
import os
from unittest import mock

import torch
from torch import nn

from isotrain.zero.shard import Shard
from isotrain.zero.store import State
from isotrain.zero.store.files import Reader


class Awkward(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(70, 64)  # large enough for 8-bit state
        self.head = nn.Linear(64, 70, bias=False)
        self.head.weight = self.embedding.weight
        self.norm = nn.BatchNorm1d(5)
        self.norm(torch.randn(4, 5))
        self.scalar = nn.Parameter(torch.randn(()))
        self.single = nn.Parameter(torch.randn(1))
        self.column = nn.Parameter(torch.randn(2, 1))
        self.empty = nn.Parameter(torch.randn(0, 3))
        self.transposed = nn.Parameter(torch.randn(3, 4).t())
        self.precise = nn.Parameter(torch.randn(7, dtype=torch.float64))
        self.frozen = nn.Parameter(torch.randn(3, 3).bfloat16(), requires_grad=False)
        self.late = nn.Parameter(torch.randn(3, 2))  # gets no gradient before update 2
        self.register_buffer("mask", torch.rand(3) > 0.5)
        self.register_buffer("scratch", torch.randn(3), persistent=False)


def cut(model, how, rank=0, world_size=1):
    shards = []
    for index, (name, parameter) in enumerate(model.named_parameters()):
        whole, shape = parameter.detach(), tuple(parameter.shape)
        uncut = how == "whole" or not whole.is_contiguous() or whole.numel() == 0
        if how == "replicated":
            shards.append(Shard(name, shape, 0, whole, replicated=True))
        elif uncut or (how == "rows" and whole.ndim == 0):
            if index % world_size == rank:
                shards.append(Shard(name, shape, 0, whole))
        elif how == "rows":  # as FSDP: the last ranks may hold no row
            start = min(rank * (rows := -(-len(whole) // world_size)), len(whole))
            shards.append(Shard(name, shape, start * whole[0].numel(), whole[start : start + rows]))
        else:  # as ZeRO: flat and unequal
            start, stop = (whole.numel() * r**2 // world_size**2 for r in (rank, rank + 1))
            shards.append(Shard(name, shape, start, whole.view(-1)[start:stop]))
    return shards


def make_state(build, how="replicated", rank=0, world_size=1, seed=0, device="cpu"):
    model = Awkward(seed).to(device)
    shards = cut(model, how, rank, world_size)
    trained = [shard for shard in shards if shard.name != "frozen"]
    groups = [
        {"params": [s.values for s in trained if len(s.shape) == 2], "kind": "hidden"},
        {"params": [s.values for s in trained if len(s.shape) != 2], "kind": "vector"},
    ]
    averages = [Shard(s.name, s.shape, s.offset, s.values * 2, s.replicated) for s in trained]
    return State(model, build(groups), shards, averages)


def part(whole, shard):
    flat = whole.reshape(-1)[shard.offset : shard.offset + shard.values.numel()]
    return flat.view(shard.values.shape)


def train(state, updates):
    """Step with gradients that depend on the update and the element alone."""
    for update in updates:
        for shard in state.shards:
            if shard.name not in ("frozen", "empty") and (shard.name != "late" or update >= 2):
                generator = torch.Generator().manual_seed(update)
                gradient = part(torch.randn(shard.shape, generator=generator), shard)
                shard.values.grad = torch.empty_like(shard.values).copy_(gradient)
        state.optimizer.step()
    return state


def contents(folder):
    """All that a checkpoint holds, without regard to its pieces."""
    reader = Reader(folder)
    described = {key: reader.manifest[key] for key in ("meta", "model", "optimizer")}
    return described, {key: reader.whole(key) for key in reader.tensors}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def flip_bit(path, position=-1):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


class Killed(BaseException):
    pass


def survives(allowed, action):
    """Run an action that, as if killed, gets to change the disk only `allowed` times."""
    calls = itertools.count()

    def mortal(function):
        def call(*args, **kwargs):
            if next(calls) >= allowed:
                raise Killed
            return function(*args, **kwargs)

        return call

    names = ("fsync", "mkdir", "rename", "replace", "rmdir", "unlink")
    patches = {name: mortal(getattr(os, name)) for name in names}
    with mock.patch.multiple(os, **patches), contextlib.suppress(Killed):
        action()
        return True
    return False
