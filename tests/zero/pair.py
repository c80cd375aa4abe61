"""A sharded model beside the same model in plain PyTorch, which plays every rank's passes."""

import contextlib
import traceback

import torch
import torch.distributed as dist

from isotrain.zero import ZeroOptimizer
from tests.zero.awkward import WIDTH

STAGES = (1, 2, 3)


def sgd(params):
    """Unlike Adam it shows a wrong scale; decay and momentum show a step that is not due."""
    return torch.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.05)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_device=False)


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def for_each(check, cases):
    """Run `check(*case)` for each case in one launch; stop at the first failure and name it."""
    for case in cases:
        try:
            check(*case)
        except Exception:
            raise AssertionError(f"case {case}:\n{traceback.format_exc()}") from None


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
