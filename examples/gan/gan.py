"""A GAN with the R1 gradient penalty, on a ring of eight blobs.

    isotrain train --config-dir conf experiment=gan

Each update has two phases, which conf/experiment/gan.yaml lists. `forward` is told which one is
training. Nothing needs detaching: a phase moves only the parameters that it matches.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ANGLES = torch.arange(8) * math.pi / 4
CENTRES = 2 * torch.stack([ANGLES.cos(), ANGLES.sin()], 1)


def ring(size: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return CENTRES[torch.arange(size) % 8] + 0.1 * torch.randn(size, 2, generator=generator)


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    hidden = (nn.Sequential(nn.Linear(n, width), nn.ReLU()) for n in (inputs, width, width))
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class GAN(nn.Module):
    def __init__(self, noise: int, width: int, penalty: float) -> None:
        super().__init__()
        self.noise, self.penalty = noise, penalty
        self.generator, self.critic = mlp(noise, width, 2), mlp(2, width, 1)

    def generate(self, count: int) -> Tensor:
        device = self.generator[-1].weight.device
        return self.generator(torch.randn(count, self.noise, device=device)).float()

    def forward(self, real: Tensor, phase: str | None) -> dict[str, Tensor]:
        fake = self.generate(len(real))
        if phase == "generator":
            return {"loss": F.softplus(-self.critic(fake)).sum()}
        real = real.detach().requires_grad_()
        scores = self.critic(real)
        outputs = {"loss": (F.softplus(-scores) + F.softplus(self.critic(fake))).sum()}
        if phase == "critic":  # and not None, as in evaluation
            (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
            outputs["loss_penalty"] = self.penalty * slope.square().sum()
        return outputs

    def on_evaluation(self, step: int) -> dict[str, Tensor]:
        points = self.generate(4000).cpu()
        distance, nearest = torch.cdist(points, CENTRES).min(1)
        density = torch.histogramdd(points, bins=128, range=[-3, 3, -3, 3]).hist
        return {
            "distance": distance.mean(),  # to the nearest centre; 0.125 in the data
            "modes": (nearest[distance < 0.3].bincount(minlength=8) > 100).sum(),
            "samples": (density / 4).clamp(max=1),  # a matrix is logged as a picture
        }
