"""What a fork might write in its first week, using every optional part of the model contract."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset


def points():
    """Training and validation sets in which a third of the labels are missing."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(24, 6, generator=generator)
    labels = (inputs[:, 0] > 0).long().where(torch.arange(24) % 3 > 0, -100)
    return TensorDataset(inputs[:11], labels[:11]), TensorDataset(inputs[11:], labels[11:])


class Network(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        layers = (nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2))
        self.blocks, self.head = nn.ModuleList(layers), nn.Linear(6, 2)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class Distillation(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.student = Network(dropout=0.0)
        # Its dropout would show at once if the loop ever put it in training mode.
        self.teacher = Network(dropout=0.5).requires_grad_(False).eval()

    def on_update(self, step):
        self.temperature = 1 + 4 / step

    def counts(self, batch):
        return {"loss_labels": (batch[1] != -100).sum()}

    def forward(self, batch):
        inputs, labels = batch
        logits, soft = self.student(inputs), (self.teacher(inputs) / self.temperature).softmax(1)
        return {
            "loss_labels": F.cross_entropy(logits, labels, reduction="sum"),
            "loss_teacher": F.cross_entropy(logits / self.temperature, soft, reduction="sum"),
            "scores": logits[:, 1] - logits[:, 0],
            "labels": labels,
        }

    def metrics(self, outputs):
        scores, labels = outputs["scores"], outputs["labels"]
        auc = (scores[labels == 1, None] > scores[labels == 0]).float().mean()
        return {"auc": auc, "in_order": scores @ torch.arange(len(scores)).float()}
