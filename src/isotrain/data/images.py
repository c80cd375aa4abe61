"""Images in one folder for each class."""

import random
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps

from isotrain.data.base import fingerprint, train_and_val
from isotrain.data.cache import cached, digest
from isotrain.data.contract import Data
from isotrain.data.readers.files import find_files, log, plain
from isotrain.errors import UserError, suggest

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm"}


@dataclass
class Images:
    samples: Sequence[tuple[Path, int]]
    size: int
    shift: float = 0.0
    flip: bool = False

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict:
        file, label = self.samples[index]
        pixels = np.asarray(ImageOps.fit(_open(file, self.size), (self.size, self.size)))
        # The loader seeds the global generators for each sample.
        if margin := round(self.shift * self.size):
            padded = np.pad(pixels, [(margin, margin), (margin, margin), (0, 0)], "reflect")
            top, left = (random.randint(0, 2 * margin) for _ in range(2))
            pixels = padded[top : top + self.size, left : left + self.size]
        if self.flip and random.random() < 0.5:
            pixels = pixels[:, ::-1]
        inputs = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32) / 127.5 - 1
        return {"inputs": torch.from_numpy(inputs), "targets": label}


def images(
    path: str | None = None,
    val_path: str | None = None,
    size: int = 32,
    shift: float = 0.125,
    flip: bool = True,
    val_fraction: float = 0.1,
) -> Data:
    if size < 1 or not 0 <= shift < 1:
        raise UserError(
            f"data.size must be positive and data.shift in [0, 1), not {size}, {shift}."
        )
    root = _example() if path is None else Path(path).expanduser()
    roots = _split_folders(root, val_path)
    splits = [_list(folder) for folder in roots]
    classes = sorted({name for _, name in splits[0]})
    if len(classes) < 2:
        raise UserError(f"{roots[0]} needs a folder of images for each of at least two classes.")
    numbers = {name: number for number, name in enumerate(classes)}
    for file, name in splits[-1]:
        if name not in numbers:
            hint = suggest(name, classes)
            raise UserError(f"{file}: {roots[0]} has no class '{name}'. {hint:.200}")
    contents = [_check([file for file, _ in part]) for part in splits]

    samples = [[(file, numbers[name]) for file, name in part] for part in splits]
    train, val = train_and_val(samples, val_fraction)
    labels = [[label for _, label in part] for part in samples]
    return Data(
        Images(train, size, shift, flip),
        val and Images(val, size),
        info={"num_classes": len(classes), "classes": classes, "channels": 3, "size": size},
        fingerprint=fingerprint(contents, labels, classes, len(train), size),
    )


def _split_folders(root: Path, val_path: str | None) -> list[Path]:
    """The training folder and any validation folder, so that `train` is not taken for a class."""
    inside = {plain(folder.name): folder for folder in root.glob("*/")}
    train = inside.get("train")
    if train is None or not any(folder.name[0] != "." for folder in train.glob("*/")):
        train, inside = root, {}
    if val_path is not None:
        return [train, Path(val_path).expanduser()]
    return [train, *[inside[name] for name in ("val", "valid", "validation") if name in inside][:1]]


def _list(root: Path) -> list[tuple[Path, str]]:
    files = find_files(root, SUFFIXES)
    if not root.is_dir():
        raise UserError(
            f"{root} is not a folder. Images need one, with a subfolder for each class."
        )
    places = {file: file.relative_to(root).parts for file in files}
    if loose := [file for file in files if len(places[file]) == 1]:
        log.warning(
            f"Skipped {len(loose)} image(s) outside any class's folder, such as {loose[0]}."
        )
    return [
        (file, unicodedata.normalize("NFC", parts[0]).strip())
        for file, parts in places.items()
        if len(parts) > 1
    ]


def _check(files: list[Path]) -> str:
    """Decode every image once, so that a broken one stops the run now and not hours into it."""

    def decode(_: Path) -> str:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda file: _open(file, 1).close(), files))
        return digest(files)

    return cached("images", files, decode)[1]


def _open(file: Path, size: int) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB, on white."""
    try:
        with Image.open(file) as stored:
            stored.draft(None, (2 * size, 2 * size))  # JPEG decodes faster at a smaller scale
            image = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"{file} is not a whole image ({error}). Replace or remove it.") from None
    if image.mode.startswith("I;16"):  # converting would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _example() -> Path:
    log.info("data.path is not set, so this uses the built-in shapes.")
    return cached("shapes", [], lambda folder: _draw_shapes(folder / "shapes"))[0] / "shapes"


def _draw_shapes(root: Path) -> None:
    """Bright shapes on dark grounds."""
    rng = random.Random(0)
    for name, sides in {"circle": 32, "square": 4, "triangle": 3}.items():
        (root / name).mkdir(parents=True)
        for number in range(300):
            ground, ink = (tuple(low + rng.randrange(100) for _ in "rgb") for low in (0, 156))
            circle = (rng.randint(12, 20), rng.randint(12, 20), rng.randint(8, 12))
            image = Image.new("RGB", (32, 32), ground)
            ImageDraw.Draw(image).regular_polygon(circle, sides, rng.randint(-15, 15), ink)
            image.save(root / name / f"{number}.png")
