"""Semantic segmentation of noisy shapes, scored by mIoU from torchmetrics.

    isotrain train --config-dir conf experiment=segmentation

The metric holds one confusion matrix, however large the validation set is.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics.classification import MulticlassJaccardIndex

CLASSES, VOID = ["background", "disc", "square"], 255


class Shapes(torch.utils.data.Dataset):
    """A disc and a square, each with its own tint. The picture's edge has no label."""

    def __init__(self, count: int, size: int, first: int) -> None:
        self.count, self.size, self.first = count, size, first

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        generator, size = torch.Generator().manual_seed(self.first + index), self.size
        grid = torch.cartesian_prod(*[torch.linspace(0, 1, size)] * 2).view(size, size, 2)
        mask = torch.zeros(size, size, dtype=torch.long)
        for label, norm in (1, 2), (2, torch.inf):
            *centre, radius = torch.rand(3, generator=generator)
            mask[(grid - torch.stack(centre)).norm(norm, dim=2) < 0.1 + 0.2 * radius] = label
        image = F.one_hot(mask, 3).permute(2, 0, 1) + torch.randn(
            3, size, size, generator=generator
        )
        return image, F.pad(mask[1:-1, 1:-1], (1, 1, 1, 1), value=VOID)


def splits(size: int) -> tuple[Shapes, Shapes]:
    return Shapes(2000, size, first=0), Shapes(100, size, first=2000)


class Segmenter(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(n, width, 3, padding=1) for n in (3, width, width))
        self.head = nn.Conv2d(width, len(CLASSES), 1)
        self.iou = MulticlassJaccardIndex(len(CLASSES), average="none", ignore_index=VOID)

    def counts(self, batch: list[Tensor]) -> dict[str, Tensor]:
        return {"loss": (batch[1] != VOID).sum()}

    def forward(self, batch: list[Tensor]) -> dict[str, Tensor]:
        x, masks = batch
        for layer in self.layers:
            x = F.gelu(layer(x))
        logits = self.head(x).float()
        if not self.training:
            self.iou.update(logits.argmax(1), masks)
        return {"loss": F.cross_entropy(logits, masks, ignore_index=VOID, reduction="sum")}

    def metrics(self, outputs: dict) -> dict:
        iou = self.iou.compute()
        return {"miou": iou.mean(), "iou": dict(zip(CLASSES, iou, strict=True))}
