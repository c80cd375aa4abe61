"""Small models that break sharding. Each maps a batch to a loss.

Where ranks are to differ, a model looks at `route`, which the batch carries, so that one process
can run the very same passes.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

WIDTH = 12
MODELS = {}


def awkward(cls):
    MODELS[cls.__name__] = cls
    return cls


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 47)
        self.down = nn.Linear(47, WIDTH)

    def forward(self, x, route=0):
        return x + self.down(self.up(self.norm(x)).tanh())


@awkward
class Plain(nn.Module):
    block = Block

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(self.block() for _ in range(3))
        self.head = nn.Linear(WIDTH, WIDTH)
        self.change()

    def change(self):
        pass

    def body(self, x, route):
        for block in self.blocks:
            x = block(x, route)
        return x

    def forward(self, x, route=0):
        return self.head(self.body(self.first(x), route)).float().sin().square().mean()


def in_blocks(cls):
    """Register a `Plain` made of such blocks."""
    awkward(type(cls.__name__, (Plain,), {"block": cls}))
    return cls


@awkward
class Tied(Plain):
    def change(self):
        self.head.weight = self.first.weight
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.blocks[1].down.bias = self.head.bias


@awkward
class SameBlockListedTwice(Plain):
    def change(self):
        self.blocks[2] = self.blocks[0]
        self.alias = self.blocks[1]


@awkward
class Frozen(Plain):
    def change(self):
        self.first.requires_grad_(False)
        self.blocks[1].requires_grad_(False)
        self.blocks[2].up.weight.requires_grad_(False)
        self.blocks[2].count = nn.Parameter(torch.arange(5), requires_grad=False)


@awkward
class Unused(Plain):
    def change(self):
        self.blocks[1].spare = nn.Linear(30, 30)
        self.spare = nn.Linear(3, 3)

    def body(self, x, route):
        return self.blocks[1](self.blocks[0](x))


@awkward
class SometimesUsed(Plain):
    def change(self):
        self.extra = nn.Linear(WIDTH, WIDTH)
        self.zeroed = nn.Parameter(torch.ones(WIDTH))

    def body(self, x, route):
        x = super().body(x + 0 * self.zeroed, route)  # a gradient of zero is still a gradient
        return self.extra(x) if route % 5 == 1 else x


@awkward
class CalledTwiceAndBackwards(Plain):
    def body(self, x, route):
        for index in (2, 2, 0, 1, 0):
            x = self.blocks[index](x)
        return self.first(x)


@awkward
class DetachedOnSomeRanks(Plain):
    def body(self, x, route):
        for index, block in enumerate(self.blocks):
            x = block(x).detach() if index == route % 4 else block(x)
        return x


@awkward
class CheckpointedBlocks(Plain):
    reentrant = False

    def body(self, x, route):
        for index in (0, 1, 2, 1):
            x = checkpoint(self.blocks[index], x, use_reentrant=self.reentrant)
        return x


@awkward
class ReentrantBlocks(CheckpointedBlocks):
    reentrant = True


@awkward
class ReentrantToTheEnd(Plain):
    def forward(self, x, route=0):
        def rest(x):
            x = F.layer_norm(x, (WIDTH,), self.blocks[2].norm.weight)
            return self.head(checkpoint(self.body, x, route, use_reentrant=True)).sin().mean()

        return checkpoint(rest, self.head(self.first(x)), use_reentrant=True)


@awkward
class CheckpointedSegment(Plain):
    def body(self, x, route):
        def segment(x):
            return Plain.body(self, x @ self.blocks[1].up.weight[:WIDTH], route)

        return checkpoint(segment, x, use_reentrant=False)


@awkward
class SavedOnCpu(Plain):
    def body(self, x, route):
        with torch.autograd.graph.save_on_cpu():
            return self.blocks[0].norm(super().body(x, route))


@awkward
class ReadOutside(Plain):
    def body(self, x, route):
        early = self.blocks[2].up.weight.t()
        x = super().body(x * self.blocks[1].norm.weight, route)
        x = F.linear(x @ early, self.blocks[0].down.weight)
        return x + 1e-2 * torch.stack([block.up.weight for block in self.blocks]).square().sum()


@awkward
class ReadOutsideOnSomeRanks(Plain):
    def body(self, x, route):
        x = self.blocks[route % 3].norm(x) if route % 2 else x
        return self.blocks[-route % 3].norm(super().body(x, route))


@awkward
class BlocksNeverCalled(Plain):
    def body(self, x, route):
        for block in self.blocks[:2]:
            x = x + block.down(block.up(block.norm(x)))
        return self.blocks[2].forward(x)


@awkward
class NestedContainers(Plain):
    def change(self):
        self.blocks = nn.ModuleList(nn.ModuleList([Block(), Block()]) for _ in range(2))
        self.scales = nn.ParameterList([torch.ones(WIDTH), torch.ones(1)])

    def body(self, x, route):
        for pair, scale in zip(self.blocks, self.scales, strict=True):
            x = pair[route % 2](x) * scale
        return x


@awkward
class SequentialBranches(Plain):
    def change(self):
        del self.blocks
        self.left = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), Block())
        self.right = nn.Sequential(Block())

    def body(self, x, route):
        return self.left(x) if route % 2 else self.right(x)


@awkward
class Transformer(Plain):
    def change(self):
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 20, dropout=0.0, batch_first=True)
        self.blocks = nn.TransformerEncoder(layer, 2)

    def body(self, x, route):
        return self.blocks(x)


@awkward
class Recurrent(Plain):
    def change(self):
        self.blocks = nn.ModuleList(
            [nn.LSTM(WIDTH, WIDTH, 2), nn.GRU(WIDTH, WIDTH), nn.MultiheadAttention(WIDTH, 2)]
        )

    def body(self, x, route):
        x = self.blocks[1](self.blocks[0](x)[0])[0]
        return self.blocks[2](x, x, x)[0]


@awkward
class Reparametrized(Plain):
    def change(self):
        self.blocks[0] = torch.nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)).eval()
        self.blocks[1] = parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
        parametrizations.orthogonal(self.blocks[2].up)

    def train(self, mode=True):
        return self  # spectral_norm's power iteration would count the passes

    def body(self, x, route):
        return self.blocks[2](self.blocks[1](self.blocks[0](x).tanh()))


@dataclass
class Output:
    hidden: torch.Tensor
    extras: dict


@awkward
class OddOutputs(Plain):
    class block(Block):
        def forward(self, x):
            hidden = super().forward(x)
            self.penalty = self.up(hidden).square().mean()
            return Output(hidden, {"weights": [self.norm.weight, self.up.weight[:2]]})

    def body(self, x, route):
        outputs = []
        for block in self.blocks:
            outputs.append(block(x))
            x = outputs[-1].hidden + 0
        for output in outputs:
            scale, rows = output.extras["weights"]
            x = x * scale + rows[0] * rows[1]
        return x * (1 + sum(block.penalty for block in self.blocks))


@awkward
class ChangedInPlace(Plain):
    def body(self, x, route):
        for block in self.blocks:
            x = block(x).mul_(0.7)
            x[0] += 1
        return x


class KeepsItsWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight.detach()
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.weight, (grad * ctx.x).flatten(0, -2).sum(0)


class SavesItsWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).flatten(0, -2).sum(0)


@awkward
class CustomFunctions(Plain):
    class block(Block):
        def forward(self, x, route):
            x = KeepsItsWeight.apply(super().forward(x), self.down.bias)
            return SavesItsWeight.apply(x, self.norm.weight)

    def body(self, x, route):
        x = SavesItsWeight.apply(x, self.blocks[1].down.bias)
        return KeepsItsWeight.apply(super().body(x, route), self.blocks[0].down.bias)


@awkward
class GradientPenalty(Plain):
    def forward(self, x, route=0):
        if not torch.is_grad_enabled():
            return super().forward(x)
        x = x.clone().requires_grad_()
        loss = super().forward(x)
        return loss + 10 * torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


@awkward
class FewerElementsThanRanks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.PReLU()])
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x, route=0):
        return (self.blocks[0](x) * self.scale - 1).square().mean()


@in_blocks
class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x, route):
        for index in range(route % 3):  # none at all on some ranks
            x = self.experts[(route + index) % 4](x)
        return x


@in_blocks
class CheckpointsInside(Block):
    def forward(self, x, route):
        x = checkpoint(super().forward, x, use_reentrant=True)
        return checkpoint(super().forward, x, use_reentrant=route % 2 == 0)


@in_blocks
class OddShapesAndStrides(Block):
    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.tensor(0.9))
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.transposed = nn.Parameter(torch.randn(WIDTH, WIDTH).t() / 4)
        self.gappy = nn.Parameter(torch.randn(WIDTH, 2)[:, 0])
        self.conv = nn.Conv2d(3, 3, 3, padding=1).to(memory_format=torch.channels_last)

    def forward(self, x, route):
        x = super().forward(x) @ self.transposed * self.scalar + self.gappy + self.empty.sum()
        return self.conv(x[None])[0]


@in_blocks
class MixedDtypes(Block):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(WIDTH, WIDTH, dtype=torch.float64)
        self.phase = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))

    def forward(self, x, route):
        x = self.wide(super().forward(x).double()).float()
        return (x * self.phase.conj() * self.phase.roll(1)).real.tanh()


@in_blocks
class Buffers(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.randn(WIDTH))
        self.register_buffer("mask", (torch.rand(2, WIDTH) > 0.2).t()[:, 0], persistent=False)
        self.batch_norm = nn.BatchNorm1d(5, track_running_stats=False)

    def forward(self, x, route):
        return self.batch_norm(super().forward(x + self.shift)) * self.mask


@in_blocks
class EditsItsWeights(Block):
    def forward(self, x, route):
        self.up.weight.data.clamp_(-0.2, 0.2)
        self.down.weight.data = self.down.weight.data.clamp(-0.1, 0.1)
        return super().forward(x)
