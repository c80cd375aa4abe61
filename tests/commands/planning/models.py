"""Models that try the planner, all trained on `tests.toys.Points`."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from tests.toys import Net


class Contrastive(Net):
    def forward(self, batch):
        z = self.blocks[0](batch["x"])
        return {"loss": F.cross_entropy(z @ z.T, torch.arange(len(z)), reduction="sum")}


class Centred(Net):
    def predict(self, x):
        return super().predict(x - x.mean(0))


class Coin(Net):
    def predict(self, x):
        return super().predict(x * random.choice([-1, 1]))


class Declared(Net):
    couples_samples = True


class Routed(Net):
    """Its path depends on its weights, which a trace does not have."""

    def predict(self, x):
        print("a model may print")
        return super().predict(x if self.head(x).sum() > 0 else -x)


class Taught(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = Net(), Net(dropout=0.5).requires_grad_(False).eval()

    def forward(self, batch):
        # It may branch on the batch, whose values a trace does have.
        x = batch["x"] if batch["y"].sum() > 0 else -batch["x"]
        return {"loss": (self.student.predict(x) - self.teacher.predict(x)).square().sum()}
