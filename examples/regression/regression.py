"""A regression on a CSV file: a data set, a network, a loss and a metric."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from isotrain.data import read_records


class Table(TensorDataset):
    """Samples of (the standardised `inputs` columns, the `target` column)."""

    def __init__(self, path: str, inputs: list[str], target: str, trained_info: dict | None = None):
        # `isotrain predict` passes the run's info, so new rows are scaled as the old ones were.
        columns = inputs if trained_info else [*inputs, target]
        rows = read_records(path, columns)
        values = torch.tensor([[row.number(name) for name in columns] for row in rows])
        # A constructor under `model` that names one of these receives it.
        self.info = trained_info or {
            "features": len(inputs),
            "mean": values.mean(0).tolist(),
            "std": values.std(0).clamp(min=1e-8).tolist(),
        }
        mean, std = (torch.tensor(self.info[name][:-1]) for name in ("mean", "std"))
        x = (values[:, : len(inputs)] - mean) / std
        super().__init__(*([x] if trained_info else [x, values[:, -1]]))


class MLP(nn.Module):
    def __init__(self, features: int, mean: list[float], std: list[float], width: int, layers: int):
        super().__init__()
        self.mean, self.std = mean[-1], std[-1]  # of the target: outputs are in the file's units
        self.first = nn.Linear(features, width)
        # The children of a ModuleList are the blocks that stage 3 gathers one at a time.
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.last = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = x + nn.functional.gelu(block(x))
        return self.mean + self.std * self.last(x).squeeze(-1)


def pinball(predictions: Tensor, targets: Tensor, quantile: float) -> Tensor:
    """The loss of each sample. It is lowest where that share of targets lies below."""
    error = targets - predictions
    return torch.maximum(quantile * error, (quantile - 1) * error)


def r2(predictions: Tensor, targets: Tensor) -> Tensor:
    """The share of the variance that is explained, over the whole validation set."""
    return 1 - (targets - predictions).square().sum() / (targets - targets.mean()).square().sum()
