"""A regression on a CSV file: a data set, a network, a loss and a metric."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from isotrain.data import read_records


class Table(TensorDataset):
    """Samples of (the `inputs` columns, the `target` column), every column standardised."""

    def __init__(self, path: str, inputs: list[str], target: str):
        columns = [*inputs, target]
        rows = read_records(path, columns)
        values = torch.tensor([[row.number(name) for name in columns] for row in rows])
        mean, std = values.mean(0), values.std(0).clamp(min=1e-8)
        values = (values - mean) / std
        super().__init__(values[:, :-1], values[:, -1])
        # A constructor under `model` that names one of these receives it.
        self.info = {"features": len(inputs), "mean": mean.tolist(), "std": std.tolist()}


class MLP(nn.Module):
    def __init__(self, features: int, width: int, layers: int):
        super().__init__()
        self.first = nn.Linear(features, width)
        # The children of a ModuleList are the blocks that stage 3 gathers one at a time.
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.last = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = x + nn.functional.gelu(block(x))
        return self.last(x).squeeze(-1)


def pinball(predictions: Tensor, targets: Tensor, quantile: float) -> Tensor:
    """The loss of each sample. It is lowest where that share of targets lies below."""
    error = targets - predictions
    return torch.maximum(quantile * error, (quantile - 1) * error)


def r2(predictions: Tensor, targets: Tensor) -> Tensor:
    """The share of the variance that is explained, over the whole validation set."""
    return 1 - (targets - predictions).square().sum() / (targets - targets.mean()).square().sum()
