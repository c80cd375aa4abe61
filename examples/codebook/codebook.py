"""A VQ-VAE whose codebook is a moving average of what the encoder gives, on built-in shapes.

    isotrain train --config-dir conf experiment=codebook

Most implementations move the codebook in `forward`. Then each rank has another codebook, and each
micro-batch sees what the one before it wrote. Here `forward` only reads it, and returns what the
move needs. `after_update` gets that for the whole batch, so no layout changes the result.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class VQVAE(nn.Module):
    def __init__(self, codes: int, width: int, decay: float, commitment: float) -> None:
        super().__init__()
        self.decay, self.commitment = decay, commitment
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 32, 4, 2, 1), nn.ReLU(), nn.Conv2d(32, width, 4, 2, 1)
        )
        self.decoder = nn.Sequential(
            nn.ConvTranspose2d(width, 32, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(32, 3, 4, 2, 1)
        )
        self.register_buffer("codebook", 0.1 * torch.randn(codes, width))
        self.register_buffer("usage", torch.zeros(codes))  # vectors per update, on average

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        images = batch["inputs"]
        vectors = self.encoder(images).permute(0, 2, 3, 1).float()
        chosen = torch.cdist(vectors.flatten(1, 2), self.codebook).argmin(-1)
        nearest = self.codebook[chosen].view_as(vectors)
        # The decoder gets the codes, and the encoder gets their gradient.
        decoded = self.decoder((vectors + (nearest - vectors).detach()).permute(0, 3, 1, 2))
        return {
            "loss_image": (decoded - images).square().mean((1, 2, 3)).sum(),
            "loss_commitment": self.commitment * (vectors - nearest).square().mean((1, 2, 3)).sum(),
            "vectors": vectors,  # outputs with a row for each sample go to after_update
            "chosen": chosen,
        }

    def after_update(self, step: int, outputs: dict[str, Tensor]) -> None:
        vectors = outputs["vectors"].flatten(0, 2)
        members = F.one_hot(outputs["chosen"].flatten(), len(self.codebook)).float()
        totals = (self.usage[:, None] * self.codebook).lerp(members.T @ vectors, 1 - self.decay)
        self.usage.lerp_(members.sum(0), 1 - self.decay)
        # A code that is hardly used starts again at a random vector. All ranks draw the same.
        fresh = vectors[torch.randint(len(vectors), self.usage.shape)]
        alive = self.usage[:, None] > 0.1
        self.codebook.copy_(torch.where(alive, totals / self.usage[:, None], fresh))

    def metrics(self, outputs: dict[str, Tensor]) -> dict[str, float]:
        return {"codes_used": len(outputs["chosen"].unique())}
