"""A diffusion model of a spiral, with a moving average of its weights.

    isotrain train --config-dir conf experiment=diffusion

The noise and the time are drawn in the data set, where the generators are seeded for each sample.
Drawn in `forward`, they would follow the micro-batch, and its size would be part of the experiment.
"""

import math

import torch
from torch import Tensor, nn


def spiral(places: Tensor) -> Tensor:
    angles = 3 * math.pi * places.sqrt()
    return torch.stack([angles.cos(), angles.sin()], -1) * angles[..., None] / 5


class NoisySpiral(torch.utils.data.Dataset):
    def __init__(self, size: int) -> None:
        self.points = spiral(torch.linspace(0, 1, size))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"clean": self.points[index], "noise": torch.randn(2), "time": torch.rand(1)}


def levels(time: Tensor) -> tuple[Tensor, Tensor]:
    """How much signal and how much noise, from clean at time 0 to pure noise at 1."""
    return (time * math.pi / 2).cos(), (time * math.pi / 2).sin()


class Diffusion(nn.Module):
    """It predicts the velocity, as in Salimans and Ho's progressive distillation (2022)."""

    def __init__(self, width: int, layers: int, sampling_steps: int) -> None:
        super().__init__()
        self.sampling_steps = sampling_steps
        self.first, self.last = nn.Linear(3 * 2 * 5, width), nn.Linear(width, 2)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(layers)
        )

    def velocity(self, points: Tensor, time: Tensor) -> Tensor:
        waves = torch.cat([points, time], 1)[..., None] * 2 ** torch.arange(-1.0, 4).to(time)
        x = self.first(torch.cat([waves.sin(), waves.cos()], 1).flatten(1))
        for block in self.blocks:
            x = x + block(x)
        return self.last(x).float()

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        signal, noise = levels(batch["time"])
        noisy = signal * batch["clean"] + noise * batch["noise"]
        target = signal * batch["noise"] - noise * batch["clean"]
        return {"loss": (self.velocity(noisy, batch["time"]) - target).square().mean(1).sum()}

    def on_evaluation(self, step: int) -> dict[str, Tensor]:
        """The model holds the averaged weights here."""
        points = torch.randn(2000, 2, device=self.last.weight.device)
        signal, noise = levels(torch.tensor(1 / self.sampling_steps))
        for left in range(self.sampling_steps, 0, -1):  # DDIM: each step is a small rotation
            time = torch.full_like(points[:, :1], left / self.sampling_steps)
            points = signal * points - noise * self.velocity(points, time)
        points = points.cpu()
        gaps = (points[:, None] - spiral(torch.linspace(0, 1, 2000))).norm(dim=2)
        density = torch.histogramdd(points, bins=128, range=[-2.5, 2.5, -2.5, 2.5]).hist
        return {"distance": gaps.amin(1).mean(), "samples": (density / 2).clamp(max=1)}
