"""Ordinary research code that is hard on a layout. The models train on `tests.toys.Points`."""

import os
import signal

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.toys import Net, toy


def research(model, *overrides, **arguments):
    usual = [o for o in toy(**arguments) if "~optimizer" not in overrides or "optimizer" not in o]
    return [*usual, f"model._target_=tests.research.{model}", *overrides]


def optimizer(name, *overrides):
    return ["~optimizer", f"+optimizer={{_target_:tests.research.{name},lr:0.02}}", *overrides]


def stop_if_asked(step):
    if step == int(os.environ.get("STOP_AT", 0)):
        os.kill(os.getpid(), signal.SIGUSR1)


class Stoppable(Net):
    def on_update(self, step):
        stop_if_asked(step)


class Repeats(nn.Sequential):
    """Runs again for some micro-batches, once `repeats` is set."""

    def forward(self, x):
        again = self.repeats and x[0, 0] > 0
        return (
            (super().forward(x) + super().forward(x.flip(1))) / 2 if again else super().forward(x)
        )


class Normalised(Stoppable):
    """BatchNorm that meets lone samples and repeated calls, and spectral norm of both kinds."""

    def __init__(self):
        super().__init__()
        kinds = {0.1: nn.utils.parametrizations.spectral_norm, None: nn.utils.spectral_norm}
        self.blocks = nn.ModuleList(
            Repeats(
                wrap(nn.Linear(4, 4)), nn.BatchNorm1d(4, momentum=m), nn.Tanh(), nn.Dropout(0.1)
            )
            for m, wrap in kinds.items()
        )

    def on_update(self, step):
        super().on_update(step)
        for block in self.blocks:
            block.repeats = step > 2


class Wide(nn.Module):
    """Odd sizes that any chunk size cuts, with a convolution, BatchNorm, dropout and a tie."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 9 * 25)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(9, 9, 3, padding=1), nn.BatchNorm2d(9), nn.Dropout(0.1))
            for _ in range(3)
        )
        self.blocks[2][0].weight = self.blocks[0][0].weight
        self.rare, self.head = nn.Linear(4, 131), nn.Linear(9 * 25, 1)
        self.head.weight.data[0, :40] = -0.0

    def on_update(self, step):
        stop_if_asked(step)
        self.blocks[1].requires_grad_(step > 2)

    def forward(self, batch):
        x = self.first(batch["x"]).view(-1, 9, 5, 5)
        for block in self.blocks:
            x = x + block(x).tanh()
        pruned = x.flatten(1) * (torch.arange(9 * 25, device=x.device) >= 40)
        outputs = {"loss": 0.1 * (self.head(pruned)[:, 0] - batch["y"]).square().sum()}
        if len(rare := batch["x"][batch["x"][:, 0] > 1]):
            outputs["loss_rare"] = 0.01 * self.rare(rare).square().sum()
        return outputs


class Queue(Stoppable):
    """Keeps recent features and a momentum teacher, in `after_update` or, wrongly, in `forward`."""

    def __init__(self, where="after_update"):
        super().__init__()
        self.where, self.teacher = where, nn.Linear(4, 1).requires_grad_(False)
        self.register_buffer("queue", torch.ones(16))

    def forward(self, batch):
        x = batch["x"]
        guess = self.predict(x) + self.teacher(x)[:, 0]
        weights = torch.linspace(0, 0.1, 16)
        loss = (guess - batch["y"] + (self.queue.clone() * weights).sum()).square().sum()
        if self.where != "after_update" and self.training:
            target = self.queue.data if self.where == "data" else self.queue
            target.copy_(torch.cat([guess.detach(), self.queue])[:16])
        return {"loss": loss, "guess": guess}

    def after_update(self, step, outputs):
        if self.where == "after_update":
            self.queue.copy_(torch.cat([outputs["guess"], self.queue])[:16])
        self.teacher.weight.lerp_(self.head.weight, 0.3)
        self.blocks[0][0].weight.mul_(0.99)


class Counts(Net):
    """Its loss never reads what its forward pass writes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def predict(self, x):
        self.seen += len(x) * self.training
        return super().predict(x)


class Thaws(Net):
    def __init__(self, frozen=False):
        super().__init__()
        self.blocks.requires_grad_(not frozen)

    def on_update(self, step):
        stop_if_asked(step)
        self.blocks.requires_grad_(step > 3)
        self.head.bias.requires_grad_(step != 5)


class AssignsData(Stoppable):
    def __init__(self):
        super().__init__()
        self.teacher = Net().requires_grad_(False).eval()
        self.register_buffer("level", torch.zeros(()))

    @torch.no_grad()
    def on_update(self, step):
        super().on_update(step)
        for own, behind in zip(self.parameters(), self.teacher.parameters(), strict=False):
            behind.data = 0.7 * behind.data + 0.3 * own.data
        self.level = self.predict(torch.ones(2, 4)).mean()  # its own method, from a hook

    def forward(self, batch):
        guess = self.predict(batch["x"]) - self.teacher.predict(batch["x"]) + self.level
        return {"loss": (guess - batch["y"]).square().sum()}


class Constrains(Net):
    def __init__(self, which):
        super().__init__()
        self.which = which

    def predict(self, x):
        if self.which == "in_place":
            self.head.weight.data.clamp_(-0.1, 0.1)
        else:
            layer = self.head if self.which == "root" else self.blocks[0][0]
            layer.weight.data = layer.weight.data.clamp(-0.1, 0.1)
        return super().predict(x)


class Penalty(Net):
    def __init__(self, second_order=True):
        super().__init__(dropout=0.1, batch_norm=True)
        self.second_order = second_order

    def forward(self, batch):
        outputs = super().forward(batch)
        if self.training:
            x = batch["x"].clone().requires_grad_()
            total = self.predict(x).sum()
            (slope,) = torch.autograd.grad(total, x, create_graph=self.second_order)
            moved = super().forward(batch | {"x": batch["x"] + slope})["loss"]
            outputs["loss_penalty"] = slope.square().sum() if self.second_order else moved
        return outputs


class Rescales(Stoppable):
    """As RWKV does: the first pass in each mode rescales a block's weights."""

    layers_are_rescaled = False

    def predict(self, x):
        if self.training == self.layers_are_rescaled:
            with torch.no_grad():
                self.blocks[1][0].weight.mul_(4 if self.training else 0.25)
            self.layers_are_rescaled = not self.training
        return self.head(self.blocks[1](self.blocks[0](x) * (1 if self.training else 4)))[:, 0]


class Reentrant(Net):
    def predict(self, x):
        x = self.blocks[0](x)
        for _ in range(2):
            x = checkpoint(self.blocks[1], x, use_reentrant=True)
        return self.head(x)[:, 0]


class CallsBackward(Net):
    def forward(self, batch):
        if self.training:
            super().forward(batch)["loss"].backward()
        return super().forward(batch)


class AveragesLater(Net):
    def on_update(self, step):
        if step == 40:
            self.late = True

    def forward(self, batch):
        scale = 1 + int(os.environ.get("RANK", 0)) * hasattr(self, "late")
        return {"loss": scale * super().forward(batch)["loss"]}


class NearlyEqual(Net):
    def predict(self, x):
        return super().predict(x * (1 + 3e-7 * int(os.environ.get("RANK", 0))))


class Forgets(Net):
    calls = 0

    def on_update(self, step):
        self.calls += 1

    def predict(self, x):
        return super().predict(x + 0.01 * self.calls)


class ValidatesByRank(Net):
    def predict(self, x):
        return super().predict(x + int(os.environ.get("RANK", 0)) * (not self.training))


def _parameters(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


class Lookahead(torch.optim.Optimizer):
    """An inner optimizer, a counter and a list of weights, none of them in `state`."""

    def __init__(self, params, lr, stage=2, chunk_size=0.5, device="anywhere"):
        self.base = torch.optim.Adam(params, lr=lr)
        super().__init__(self.base.param_groups, self.base.defaults)
        self.period, self.share, self.count = stage, chunk_size, 0
        self.slow = [p.detach().clone() for p in _parameters(self)]

    def state_dict(self):
        return {"base": self.base.state_dict(), "own": {"count": self.count, "slow": self.slow}}

    def load_state_dict(self, state):
        self.base.load_state_dict(state["base"])
        self.param_groups = self.base.param_groups
        self.count, self.slow = state["own"]["count"], state["own"]["slow"]

    @torch.no_grad()
    def step(self, closure=None):
        self.base.step()
        self.count += 1
        for p, slow in zip(_parameters(self), self.slow, strict=True):
            if self.count % self.period == 0:
                p.copy_(slow.lerp_(p, self.share))


class ScheduleFree(torch.optim.Optimizer):
    """Holds a point between the iterate and its mean. Like the real ones, it rounds on the way."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "training": False, "count": 0})

    @torch.no_grad()
    def _move(self, training, weight):
        for group in self.param_groups:
            for p in group["params"] if group["training"] != training else ():
                if "z" in self.state[p]:
                    p.lerp_(self.state[p]["z"], weight)
            group["training"] = training

    def train(self):
        self._move(True, 0.1)

    def eval(self):
        self._move(False, 1 - 1 / 0.9)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            assert group["training"]
            group["count"] += 1
            share = 1 / group["count"]
            for p in group["params"]:
                z = self.state[p].setdefault("z", p.clone())
                p.lerp_(z, share).add_(p.grad, alpha=group["lr"] * (0.9 * (1 - share) - 1))
                z.sub_(p.grad, alpha=group["lr"])


class GlobalNorm(torch.optim.Optimizer):
    def __init__(self, params, lr, noise=0.0):
        super().__init__(params, {"lr": lr, "noise": noise})

    @torch.no_grad()
    def step(self, closure=None):
        norm = nn.utils.get_total_norm([p.grad for p in _parameters(self)])
        for group in self.param_groups:
            for p in group["params"]:
                p -= group["lr"] * p.grad / norm + group["noise"] * torch.randn_like(p)


def sum_with_offset(outputs, targets):
    return F.mse_loss(outputs, targets, reduction="sum") + 1


class Overflows(Net):
    """When a loop says so. Its loss is small enough for fp16's first scale."""

    overflows = False

    def forward(self, batch):
        loss = 0.1 * super().forward(batch)["loss"]
        if self.overflows and loss.requires_grad:
            loss.register_hook(lambda gradient: gradient * torch.inf)
        return {"loss": loss}
