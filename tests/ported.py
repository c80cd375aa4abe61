"""Models as people bring them along from a plain loop. They train on `tests.toys.Points`."""

import copy
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import PartialState
from torch import nn

from tests.toys import Net, Points


class Activated(nn.BatchNorm1d):
    """As timm's, it has a `forward` of its own."""

    def forward(self, x):
        return super().forward(x).tanh()


class Normed(Net):
    """`quirk` names what keeps its batch from being spread."""

    def __init__(self, quirk=None):
        super().__init__()
        self.quirk, self.step = quirk, 0
        norms = nn.SyncBatchNorm(4), Activated(4, momentum=None)
        linear = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 4)
        self.blocks = nn.ModuleList(map(nn.Sequential, linear, norms))

    def on_update(self, step):
        self.step = step

    def predict(self, x):
        if self.quirk == "noise" and self.step > 2:
            x = F.dropout(x, 0.2, self.training)
        if self.quirk == "interacts":
            x = x + 0.02 * self.training * x.roll(1, 0).sum(1, keepdim=True).exp()
        return super().predict(x)


class Boxes(Net):
    """Its divisor follows the ranks, as in transformers' YOLOS or in DETR's own code."""

    def __init__(self, by_itself=False):
        super().__init__()
        self.by_itself = by_itself

    def forward(self, batch):
        ranks = torch.ones(())
        if self.by_itself and dist.is_initialized():
            dist.all_reduce(ranks)
        elif PartialState._shared_state:
            ranks *= PartialState().num_processes
        return {"loss": super().forward(batch)["loss"] * ranks}


class MeanMetric(Net):
    def forward(self, batch):
        return super().forward(batch) | {"acc": (batch["y"] > -1).float().mean()}


class Double(Net):
    def __init__(self):
        super().__init__()
        self.double()

    def predict(self, x):
        return super().predict(x.double())


class Sparse(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 4, sparse=True)

    def predict(self, x):
        return super().predict(self.table((x[:, 0] * 3).long() % 20) + x)


class Filled(Net):
    def init_weights(self, module):
        for parameter in module.parameters(recurse=False):
            parameter.uniform_(2, 3)


class Distils(nn.Module):
    """A student, a teacher from `teacher`, and a frozen copy of the student."""

    def __init__(self, teacher=None, copies=False):
        super().__init__()
        import isotrain

        self.student = Filled()
        self.teacher = isotrain.load(teacher) if teacher else Filled()
        self.teacher.requires_grad_(False)
        self.copy = copy.deepcopy(self.student).requires_grad_(False) if copies else None

    def forward(self, batch):
        gap = self.student.predict(batch["x"]) - self.teacher.predict(batch["x"])
        return {"loss": gap.square().sum()}


class Forwards(Distils):
    def init_weights(self, module):
        self.student.init_weights(module)


class FailsToEvaluate(Net):
    """FAIL_IN names the place, and FAIL_FROM the first update. It counts its evaluation passes."""

    seen = 0

    def on_update(self, step):
        self.step = step

    def _fail(self, where):
        if os.environ.get("FAIL_IN") == where and self.step >= int(os.environ["FAIL_FROM"]):
            raise KeyError("a bug in evaluation")

    def forward(self, batch):
        x = self.blocks[0](batch["x"])
        self.seen += not self.training and self.step == 1
        if not self.training and os.environ.get("RANK", "1") == "1":
            self._fail("forward")
        guess = self.head(self.blocks[1](x))[:, 0] + self.seen
        return {"loss": (guess - batch["y"]).square().sum(), "guess": guess}

    def metrics(self, outputs):
        self._fail("metrics")
        return {"fifth": outputs["guess"][4]}  # more than one micro-batch has


class Pairs(Points):
    def __getitem__(self, index):
        return self.x[index], self.x[index, :1].exp()


def rmse(outputs, targets):
    return F.mse_loss(outputs, targets).sqrt()
