"""A LightningModule, ported. docs/lightning.md has the original beside it.

isotrain train --config-dir conf experiment=torch_defaults model=classifier data=classifier
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassF1Score


class Classifier(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 3))
        self.f1 = MulticlassF1Score(3)

    def forward(self, batch: list[Tensor]) -> dict[str, Tensor]:
        x, y = batch
        logits = self.net(x)
        if not self.training:
            self.f1.update(logits, y)
        return {"loss": F.cross_entropy(logits, y, reduction="sum")}

    def metrics(self, outputs: dict) -> dict[str, Tensor]:
        return {"f1": self.f1.compute()}


def splits() -> tuple[TensorDataset, TensorDataset]:
    """The class is the largest of the first three features."""
    x = torch.randn(1200, 8, generator=torch.Generator().manual_seed(0))
    y = x[:, :3].argmax(1)
    return TensorDataset(x[:1000], y[:1000]), TensorDataset(x[1000:], y[1000:])
