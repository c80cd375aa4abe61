"""Models with phases, whole-batch losses or rollouts. They train on `tests.toys.Points`."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.research import stop_if_asked
from tests.toys import toy


def coupled(model, *overrides, **arguments):
    return [*toy(**arguments), f"model._target_=tests.coupled.models.{model}", *overrides]


def mlp(inputs, outputs, *middle):
    return nn.ModuleList([nn.Sequential(nn.Linear(inputs, 8), *middle), nn.Linear(8, outputs)])


def run(blocks, x):
    return blocks[1](blocks[0](x).tanh())


class Towers(nn.Module):
    """The temperature and the projector belong to `batch_loss` alone."""

    def __init__(self, noisy=False):
        super().__init__()
        middle = [nn.Dropout(0.2), nn.BatchNorm1d(8)] if noisy else []
        self.left, self.right = mlp(4, 5, *middle), mlp(4, 5)
        self.temperature = nn.Parameter(torch.tensor([0.5]))
        self.projector = nn.Sequential(nn.Linear(5, 5), *[nn.BatchNorm1d(5)] * noisy)

    def on_update(self, step):
        stop_if_asked(step)

    def forward(self, batch):
        left, right = run(self.left, batch["x"]), run(self.right, batch["x"].cos())
        return {"left": left, "right": right, "y": batch["y"], "loss_size": left.square().sum()}

    def batch_loss(self, outputs):
        scores = self.projector(outputs["left"]) @ outputs["right"].T * self.temperature.exp()
        own = torch.arange(len(scores))
        return {"loss": F.cross_entropy(scores, own), "group": len(scores)}


class OnlyCoupled(Towers):
    """Its forward has no loss, and its rows have another width in each micro-batch."""

    def forward(self, batch):
        outputs = super().forward(batch)
        return {"left": outputs["left"], "right": outputs["right"][:, : 2 + len(batch["x"])]}

    def batch_loss(self, outputs):
        right = F.pad(outputs["right"], (0, 5 - outputs["right"].shape[1]))
        return super().batch_loss(outputs | {"right": right})


PHASES = (
    "trainer.phases=[{name:critic,match:[critic,shared],repeat:2,"
    "optimizer:{_target_:torch.optim.Adam,lr:0.01,eps:1e-3}},"
    "{name:generator,match:[generator,shared],optimizer:{lr:0.03},"
    "scheduler:{_target_:torch.optim.lr_scheduler.ExponentialLR,gamma:0.8}}]"
)


class Gan(nn.Module):
    """No loss is detached, so each phase would leave gradients on the other's parameters."""

    def __init__(self, penalty=1.0):
        super().__init__()
        self.generator, self.critic, self.penalty = mlp(2, 4), mlp(4, 1), penalty
        self.shared = nn.Parameter(torch.ones(4))

    def on_update(self, step):
        stop_if_asked(step)

    def forward(self, batch, phase):
        real = batch["x"]
        fake = run(self.generator, torch.randn(len(real), 2)) * self.shared
        if phase != "critic":
            return {"loss": F.softplus(-run(self.critic, fake)).sum()}
        scores = run(self.critic, real := real.clone().requires_grad_())
        outputs = {"loss": (F.softplus(run(self.critic, fake)) + F.softplus(-scores)).sum()}
        if self.penalty:
            (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
            outputs["loss_penalty"] = self.penalty * slope.square().sum()
        return outputs


class CoupledGan(Gan):
    """Its generator also matches the whole batch's spread, and has a queue."""

    def __init__(self):
        super().__init__()
        self.register_buffer("latest", torch.zeros(4))

    @torch.enable_grad()  # for the penalty, in the pass that collects the rows
    def forward(self, batch, phase):
        fake = run(self.generator, torch.randn(len(batch["x"]), 2))
        return super().forward(batch, phase) | ({} if phase == "critic" else {"fake": fake})

    def batch_loss(self, outputs):
        return {"loss_spread": (outputs["fake"].std(0, correction=0) - 1).square().mean()}

    def after_update(self, step, outputs):
        self.latest.copy_(outputs["fake"].mean(0))


class Rollouts(nn.Module):
    """How many actions count is known only once they are drawn."""

    def __init__(self):
        super().__init__()
        self.policy = mlp(4, 6)

    def before_forward(self, batch):
        self.eval()
        return batch | {"actions": torch.bernoulli(run(self.policy, batch["x"]).sigmoid())}

    def counts(self, batch):
        return {"loss": batch["actions"].sum()}

    def forward(self, batch):
        # Another loss in eval mode shows if `before_forward` left the model in it.
        losses = batch["actions"] * F.softplus(run(self.policy, batch["x"]))
        return {"loss": losses.sum() * (1 if self.training else 2)}


class WanderingTowers(Towers):
    """Some samples take the right tower's blocks first, and some skip them."""

    def forward(self, batch):
        x, through = batch["x"], batch["x"][:, 0] > 1.0
        early = run(self.right, x) if x[0, 1] > 0 else None
        left = run(self.left, x)
        right = left.flip(1)
        if through.any():
            right = torch.where(
                through[:, None], run(self.right, x) if early is None else early, right
            )
        return {"left": left, "right": right, "loss_size": left.square().sum()}
