"""A small residual image classifier.

It normalises with GroupNorm: BatchNorm would make the micro-batch size part of the experiment.
"""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.errors import UserError
from isotrain.models.supervised import class_predictions


def _conv(inputs: int, width: int, size: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, width, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(conv, nn.GroupNorm(math.gcd(8, width), width))


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int):
        super().__init__()
        self.first = _conv(inputs, width, 3, stride)
        self.second = _conv(width, width, 3)
        self.shortcut = nn.Identity() if stride == 1 else _conv(inputs, width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.shortcut(x) + self.second(F.relu(self.first(x))))


class ResNet(nn.Module):
    """One stage of `depth` blocks for each of `widths`; each later stage halves the image."""

    def __init__(
        self,
        num_classes: int,
        channels: int = 3,
        widths: Sequence[int] = (16, 32, 64),
        depth: int = 1,
    ):
        super().__init__()
        if not widths or min(*widths, depth) < 1:
            raise UserError(f"model.widths ({widths}) and model.depth ({depth}) must be positive.")
        self.stem = _conv(channels, widths[0], 3)
        self.blocks = nn.ModuleList()
        for stage, width in enumerate(widths):
            self.blocks.append(Block(widths[max(stage - 1, 0)], width, stride=2 if stage else 1))
            self.blocks.extend(Block(width, width, stride=1) for _ in range(depth - 1))
        self.head = nn.Linear(widths[-1], num_classes)

    def init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        elif isinstance(module, nn.GroupNorm | nn.Linear):
            module.reset_parameters()

    def classify(self, batch: dict[str, Tensor]) -> Tensor:
        x = F.relu(self.stem(batch["inputs"].to(self.head.weight.dtype)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3))).float()

    def counts(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """A test image may have no class."""
        return dict.fromkeys(["loss", "accuracy"], (batch["targets"] != -100).sum())

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        logits, targets = self.classify(batch), batch["targets"]
        return {
            "loss": F.cross_entropy(logits, targets, reduction="sum"),
            "accuracy": (logits.argmax(1) == targets).sum(),
        }

    def predict_step(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return class_predictions(self.classify(batch))
