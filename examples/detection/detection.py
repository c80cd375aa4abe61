"""Object detection with transformers' YOLOS, scored by mAP at an IoU of 0.5.

    isotrain train --config-dir conf experiment=detection

Each picture's boxes are one item of a list, which reaches `metrics` and `isotrain predict`.
"""

import torch
from torch import Tensor, nn
from transformers import YolosConfig, YolosForObjectDetection
from transformers.image_transforms import center_to_corners_format as corners
from transformers.loss.loss_for_object_detection import box_iou

SIZE, CLASSES, QUERIES = 24, 3, 4


class Rectangles(torch.utils.data.Dataset):
    """One or two in each picture. A rectangle's class is its colour channel."""

    def __init__(self, count: int, first: int) -> None:
        self.count, self.first = count, first

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        generator, count = torch.Generator().manual_seed(self.first + index), 1 + index % 2
        labels = torch.randperm(CLASSES, generator=generator)[:count]
        sizes = torch.randint(8, 14, (count, 2), generator=generator)
        starts = (torch.rand(count, 2, generator=generator) * (SIZE - sizes)).long()
        image = 0.1 * torch.randn(CLASSES, SIZE, SIZE, generator=generator)
        for label, (x, y), (width, height) in zip(labels, starts, sizes, strict=True):
            image[label, y : y + height, x : x + width] += 1
        boxes = torch.cat([starts + sizes / 2, sizes], 1) / SIZE  # centre, width and height
        return image, {"class_labels": labels, "boxes": boxes}

    def collate(self, samples: list) -> dict:
        images, labels = zip(*samples, strict=True)
        return {"pixel_values": torch.stack(images), "labels": list(labels)}


def splits() -> tuple[Rectangles, Rectangles]:
    return Rectangles(20_000, first=0), Rectangles(200, first=20_000)


class Detector(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
        inputs = {"image_size": [SIZE, SIZE], "patch_size": 6, "num_detection_tokens": QUERIES}
        self.config = YolosConfig(
            **sizes, **inputs, num_attention_heads=4, num_labels=CLASSES, initializer_range=0.1
        )
        self.network = YolosForObjectDetection(self.config)
        embeddings = self.network.vit.embeddings
        for start in embeddings.detection_tokens, embeddings.position_embeddings:
            nn.init.normal_(start)  # they begin as zeros, with which all queries stay alike

    def counts(self, batch: dict) -> dict[str, float]:
        """The divisors of YOLOS's own means. A query with no object weighs less."""
        boxes = sum(len(one["boxes"]) for one in batch["labels"])
        empty = QUERIES * len(batch["labels"]) - boxes
        weight = boxes + self.config.eos_coefficient * empty
        return {"loss_ce": weight, "loss_bbox": boxes, "loss_giou": boxes}

    def forward(self, batch: dict) -> dict:
        output, config = self.network(**batch), self.config
        factors = {
            "loss_bbox": config.bbox_loss_coefficient,
            "loss_giou": config.giou_loss_coefficient,
        }
        sums = {
            name: output.loss_dict[name] * count * factors.get(name, 1)
            for name, count in self.counts(batch).items()
        }
        if self.training:
            return sums
        scores, labels = output.logits.softmax(2)[..., :-1].max(2)
        found = [
            {"scores": s, "class_labels": c, "boxes": b}
            for s, c, b in zip(scores, labels, output.pred_boxes, strict=True)
        ]
        return sums | {"found": found, "truth": batch["labels"]}

    def metrics(self, outputs: dict[str, list]) -> dict[str, Tensor]:
        each = [average_precision(outputs["found"], outputs["truth"], c) for c in range(CLASSES)]
        return {"map": torch.stack(each).nanmean()}


def average_precision(found: list[dict], truth: list[dict], label: int) -> Tensor:
    """As in Pascal VOC: a true box counts once, for the most confident box that overlaps it."""
    ranked, objects = [], 0
    for guess, real in zip(found, truth, strict=True):
        boxes, taken = corners(real["boxes"][real["class_labels"] == label]), set()
        overlaps, objects = box_iou(corners(guess["boxes"]), boxes)[0], objects + len(boxes)
        for query in guess["scores"].argsort(descending=True):
            if guess["class_labels"][query] == label:
                fits = len(boxes) > 0 and overlaps[query].max() >= 0.5
                match = int(overlaps[query].argmax()) if fits else None
                ranked.append((float(guess["scores"][query]), bool(fits and match not in taken)))
                taken.add(match)
    hits = torch.tensor([hit for _, hit in sorted(ranked, reverse=True)], dtype=torch.float)
    precision = hits.cumsum(0) / torch.arange(1, len(hits) + 1)
    return (precision.flip(0).cummax(0).values.flip(0) * hits).sum() / objects
