"""Images in one folder for each class."""

import random
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps

from isotrain.data.base import IGNORE, fingerprint
from isotrain.data.cache import cached, digest, file_hashes
from isotrain.data.contract import Data
from isotrain.data.labels import class_numbers
from isotrain.data.parallel import with_progress
from isotrain.data.readers.files import (
    PathKey,
    entries,
    find_places,
    log,
    plain,
    reading,
    split_places,
)
from isotrain.data.readers.pixels import (
    DEEP_COLOUR,
    USUAL_LEVELS,
    Levels,
    fitting_levels,
    open_image,
    value_ranges,
)
from isotrain.data.readers.split_names import Places
from isotrain.data.splits import Deferred, SplitMethod, Splitter
from isotrain.errors import UserError, suggest

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
SUFFIXES |= {".ppm", ".pgm"}
Labelled = list[tuple[Path, Any]]  # each file with the name of its class, or None


@dataclass
class Images:
    samples: Sequence[tuple[Path, int]]
    size: int
    shift: float = 0.0
    flip: bool = False
    levels: Levels = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._stamps = np.array([_stamp(self.samples[i][0]) for i in range(len(self))], np.int64)

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def unlabelled(self) -> list[int]:
        return [index for index in range(len(self)) if self.samples[index][1] == IGNORE]

    def class_numbers(self) -> list[int]:
        return [self.samples[index][1] for index in range(len(self))]

    def describe(self, index: int) -> dict[str, str]:
        return {"file": str(self.samples[index][0])}

    def __getitem__(self, index: int) -> dict:
        file, label = self.samples[index]
        if _stamp(file) != self._stamps[index]:
            raise UserError(f"{file} changed during the run. Put it back, then resume.")
        image = open_image(file, self.size, self.levels)
        pixels = np.asarray(ImageOps.fit(image, (self.size, self.size)))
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
    path: PathKey = None,
    val_path: PathKey = None,
    size: int = 32,
    shift: float = 0.125,
    flip: bool = False,
    val_fraction: float = 0.1,
    test_path: PathKey = None,
    folds: int | None = None,
    fold: int = 0,
    split_method: SplitMethod = "stable",
    keep_overlap: bool = False,
    trained_info: dict[str, Any] | None = None,
) -> Data:
    """With `trained_info`, a run's `info`, only `test_path` is read."""
    if trained_info and test_path:
        classes = trained_info["classes"]
        new = _test_by_class(find_places(test_path, SUFFIXES, folders_only=True), classes)
        only = _test_images(lambda: new, classes, size, {})
        if not only.levels:  # deep images need the scale of the training images
            return Data((), info=trained_info, test=only)
    roots = entries(_example() if path is None else path)
    for root in (*roots, *entries(val_path or roots)):
        if root.is_file():
            raise UserError(
                f"{root} is not a folder. Images need one, with a folder for each class."
            )
    train, val, test = split_places(roots, val_path, test_path, SUFFIXES, folders_only=True)
    splits = [_class_names(part) for part in (_inside_train(train, roots), val) if part]
    if len(classes := sorted({name for _, name in splits[0] if name})) < 2:
        raise UserError(
            f"{roots[0]} needs a folder of images for each of at least two classes. Folders that "
            "are named as splits are not classes."
        )
    if loose := [file for part in splits for file, name in part if name is None]:
        raise UserError(
            f"{len(loose)} image(s) lie outside any class's folder, such as {loose[0]}. Move "
            f"them, or name the others by a glob: '{loose[0].parent}/*/*'"
        )
    known = set(classes)
    for file, name in splits[-1]:
        if name not in known:
            hint = suggest(name, classes)
            raise UserError(f"{file}: {roots[0]} has no class '{name}'. {hint:.200}")
    read_test = partial(_test_by_class, test, classes) if test else None
    splitter = Splitter(val_fraction, folds, fold, split_method, keep_overlap)
    return image_data(splits, read_test, classes, size, shift, flip, splitter)


def image_data(
    splits: list[Labelled],
    read_test: Callable[[], Labelled] | None,
    classes: list[str],
    size: int,
    shift: float,
    flip: bool,
    splitter: Splitter,
) -> Data:
    if size < 1 or not 0 <= shift < 1:
        raise UserError(
            f"data.size must be positive and data.shift in [0, 1), not {size}, {shift}."
        )
    levels: Levels = {}
    samples, contents = [], []
    for part, role in zip(splits, ("training", "validation"), strict=False):
        numbered, content, levels = _check(part, classes, role, levels)
        samples.append(numbered)
        contents.append(content)
    test_keys = (lambda: _keys(read_test())) if read_test else None
    train, val, cut = splitter.split(samples, list(map(_keys, splits)), test_keys)
    labels = [[label for _, label in part] for part in samples]
    parts = [contents, labels, classes, len(train), size, *cut]
    if unusual := {mode: pair for mode, pair in levels.items() if pair != USUAL_LEVELS[mode]}:
        log.info(f"Black and white in the images with more than 8 bits: {unusual}.")
    return Data(
        Images(train, size, shift, flip, levels),
        val and Images(val, size, levels=levels),
        info={"num_classes": len(classes), "classes": classes, "channels": 3, "size": size},
        fingerprint=fingerprint(*parts, *([unusual] if unusual else [])),
        test=read_test and Deferred(partial(_test_images, read_test, classes, size, levels)),
    )


def _keys(part: Labelled) -> np.ndarray:
    """64 bits of each file's hash, so that its name and its folder play no part in the split."""
    files = [file for file, _ in part]

    def build(folder: Path) -> None:
        (folder / "keys").write_bytes(b"".join(one[:8] for one in file_hashes(files)))

    return np.fromfile(cached("image keys", files, build)[0] / "keys", "<i8")


def _test_images(
    read: Callable[[], Labelled], classes: list[str], size: int, levels: Levels
) -> Images:
    samples, _, levels = _check(read(), classes, "test", levels)
    if unlabelled := sum(label == IGNORE for _, label in samples):
        log.info(f"{unlabelled} of {len(samples)} test images have no class: their target is -100.")
    return Images(samples, size, levels=levels)


def _check(
    part: Labelled, classes: list[str], role: str, levels: Levels
) -> tuple[list, str, Levels]:
    """Decode every image once, so that a broken one stops the run now and not hours into it."""
    files, numbers = [f for f, _ in part], class_numbers([n for _, n in part], classes, role)
    each = with_progress(files, lambda file: [file])
    content, ranges = cached("images", files, lambda _: [digest(files), value_ranges(each)])[1]
    if ranges.pop(DEEP_COLOUR, [0, 255])[1] < 64 and role == "training":
        raise UserError(
            "The 16-bit colour images use at most 14 bits, of which Pillow reads only the upper "
            "ones. Scale them to the full range, or save them with 8 bits."
        )
    levels = {**fitting_levels(ranges), **levels}  # the training data sets the scale
    for mode, (low, high) in ranges.items():
        if low < levels[mode][0] or high > levels[mode][1]:
            log.warning(
                f"The {role} images have values from {low:g} to {high:g}, which are clipped to the "
                f"training images' range, {levels[mode]}."
            )
    return list(zip(files, numbers, strict=True)), content, levels


def _inside_train(places: Places, roots: list[Path]) -> Places:
    """A train/ with folders in it is a split even with no other beside it, and no class."""
    inside = [
        (file, parts[1:])
        for file, parts in places
        if parts and plain(parts[0]) == "train" and file.parents[len(parts)] in roots
    ]
    if not any(parts for _, parts in inside):
        return places
    if others := len(places) - len(inside):
        raise UserError(
            f"{roots[0]} has {others} image(s) beside train/, which holds the classes. Set "
            f"data.path to train/ itself, and data.val_path or data.test_path to the others."
        )
    return inside


def _test_by_class(places: Places, classes: list[str]) -> Labelled:
    """New images lie loose, or in folders of which none is a class."""
    named = _class_names(places)
    return [(f, None) for f, _ in named] if {n for _, n in named}.isdisjoint(classes) else named


def _class_names(places: Places) -> Labelled:
    # An unpacked archive often repeats its folder: seg_train/seg_train/forest.
    depth = all(
        len(parts) > 1 and file.parents[len(parts)].name == parts[0] for file, parts in places
    )
    return [
        (file, unicodedata.normalize("NFC", parts[depth]).strip() if parts else None)
        for file, parts in places
    ]


def _stamp(file: Path) -> int:
    with reading(file):
        return file.stat().st_mtime_ns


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
