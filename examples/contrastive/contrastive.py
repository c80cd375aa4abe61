"""Two towers that learn to match pictures with their captions, as CLIP does.

    isotrain train --config-dir conf experiment=contrastive

`forward` only embeds its micro-batch. `batch_loss` gets the embeddings of the whole global batch,
so every picture is contrasted with every caption, whatever the micro-batch size and the layout.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIDE = 16


class Boxes(torch.utils.data.Dataset):
    """A coloured box on noise. Its caption has four words: colour, size, row and column."""

    def __init__(self) -> None:
        self.captions = list(itertools.product(range(1, 8), range(2, 7), range(10), range(10)))

    def __len__(self) -> int:
        return len(self.captions)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        colour, size, row, column = caption = self.captions[index]
        image = 0.1 * torch.randn(3, SIDE, SIDE)
        red_green_blue = torch.tensor([colour >> bit & 1 for bit in range(3)])
        image[:, row : row + size, column : column + size] += red_green_blue[:, None, None]
        return {"image": image, "caption": torch.tensor(caption) + torch.arange(0, 40, 10)}


class TwoTowers(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.image_tower = nn.Sequential(
            *(nn.Conv2d(3, 32, 3, padding=1), nn.GELU(), nn.Conv2d(32, 32, 4, 2, 1), nn.GELU()),
            *(nn.Flatten(), nn.Linear(32 * (SIDE // 2) ** 2, width)),
        )
        self.text_tower = nn.Sequential(
            *(nn.Embedding(40, 32), nn.Flatten(), nn.Linear(4 * 32, 128), nn.GELU()),
            nn.Linear(128, width),
        )
        self.log_scale = nn.Parameter(torch.tensor(2.0))  # the inverse temperature

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            "images": F.normalize(self.image_tower(batch["image"]).float()),
            "texts": F.normalize(self.text_tower(batch["caption"]).float()),
        }

    def batch_loss(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Final values, not sums."""
        scores = (self.log_scale.exp() * outputs["images"] @ outputs["texts"].T).float()
        own = torch.arange(len(scores), device=scores.device)
        return {
            "loss": (F.cross_entropy(scores, own) + F.cross_entropy(scores.T, own)) / 2,
            "accuracy": (scores.argmax(1) == own).float().mean(),
        }
