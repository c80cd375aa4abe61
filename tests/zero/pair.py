"""A sharded model beside the same model in plain PyTorch, which plays every rank's passes."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from isotrain.zero import ZeroError, ZeroOptimizer
from tests.zero.awkward import WIDTH, Plain

STAGES = (1, 2, 3)


def sgd(params):
    """Unlike Adam it shows a wrong scale; decay and momentum show a step that is not due."""
    return torch.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.05)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_device=False)


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class Side:
    """One of two runs of the same loop: plain PyTorch on the whole batch, or ZeRO on a part."""

    def __init__(self, stage, build):
        self.stage, self.sharded = stage, stage is not None
        self.rank, self.size = rank_and_size() if self.sharded else (0, 1)
        torch.manual_seed(0)
        self.model = build()

    def wrap(self, optimizer, model=None, **options):
        """`optimizer` is an instance, or a function that builds one from parameters."""
        if not self.sharded:
            return optimizer(self.model.parameters()) if callable(optimizer) else optimizer
        options = {"stage": self.stage, "chunk_size": "2KiB", **options}
        return ZeroOptimizer(self.model if model is None else model, optimizer, **options)

    def batch(self, seed):
        whole = torch.randn(6, 5, WIDTH, generator=torch.Generator().manual_seed(seed))
        return whole[self.rank :: self.size]

    def backward(self, seed, route=0):
        loss = self.model(self.batch(seed), route)
        loss.backward()
        return loss

    def train(self, optimizer, seeds):
        for seed in seeds:
            self.backward(seed)
            optimizer.step()
            optimizer.zero_grad()

    def refused(self, message):
        return pytest.raises(ZeroError, match=message)


def same_as_plain(loop, stage, *arguments):
    """`loop(side)` ends with the same weights, and returns the same, with and without ZeRO."""
    sides = [Side(each, getattr(loop, "build", Plain)) for each in (None, stage)]
    expected, actual = (loop(side, *arguments) for side in sides)
    close(actual, expected)
    close(*(dict(side.model.state_dict()) for side in reversed(sides)))


def on_model(build):
    """Give a loop for `same_as_plain` another model than `Plain`."""
    return lambda loop: setattr(loop, "build", build) or loop


class Pair:
    def __init__(self, build, optimizer=sgd, on="cpu", **options):
        self.rank, self.size = rank_and_size()
        self.device, self.passes = on, 0
        torch.manual_seed(0)
        self.plain = build().to(on)
        torch.manual_seed(self.rank)  # only rank 0 starts right
        self.model = build().to(on)
        self.reference = optimizer(self.plain.parameters())
        options = {"chunk_size": "2KiB", **options}
        self.zero = ZeroOptimizer(self.model, optimizer(self.model.parameters()), **options)

    def batch(self, rank):
        generator = torch.Generator().manual_seed(100 * self.passes + rank)
        return torch.randn(3, 5, WIDTH, generator=generator).to(self.device), self.passes + rank

    def backward(self, ranks=None, sync=True):
        self.passes += 1
        for rank in range(self.size) if ranks is None else ranks:
            expected = self.plain(*self.batch(rank))
            (expected / self.size).backward()
            if rank == self.rank:
                with contextlib.nullcontext() if sync else self.zero.no_sync():
                    loss = self.model(*self.batch(rank))
                    loss.backward()
                close(loss, expected)

    def clip(self, limit=0.3):
        expected = torch.nn.utils.clip_grad_norm_(self.plain.parameters(), limit)
        close(self.zero.clip_grad_norm_(limit).double(), expected.double().to(self.device))

    def step(self):
        self.reference.step()
        self.zero.step()

    def zero_grad(self, set_to_none=True):
        self.reference.zero_grad(set_to_none)
        self.zero.zero_grad(set_to_none)

    def update(self):
        self.backward()
        self.clip()
        self.step()
        self.zero_grad()

    def evaluate(self, mode=torch.no_grad):
        with mode():
            batch = self.batch(self.rank)
            close(self.model.eval()(*batch), self.plain.eval()(*batch))
        self.model.train()
        self.plain.train()

    def check(self):
        state = self.zero.full_model_state_dict()
        close(state, self.plain.state_dict() if self.rank == 0 else {})
        assert all(type(value) is torch.Tensor for value in state.values())
        close(self.model.state_dict(), self.plain.state_dict())
