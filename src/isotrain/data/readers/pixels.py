"""Image files as 8-bit RGB, whatever depth they were saved with."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from isotrain.errors import UserError

Levels = Mapping[str, Sequence[float]]  # for each deep mode, the values that are black and white
USUAL_LEVELS = {"I;16": [0, 2**16], "I": [0, 2**8], "F": [0, 2**8]}
DEEP_COLOUR = "RGB;16"  # Pillow keeps only the upper 8 bits


def open_image(file: Path, size: int, levels: Levels) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB, on white."""
    image, mode = _decode(file, size)
    if mode in USUAL_LEVELS:  # converting would clip it to white
        black, white = levels.get(mode, USUAL_LEVELS[mode])
        scaled = (np.asarray(image, np.float64) - black) * (256 / (white - black))
        image = Image.fromarray(scaled.clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def value_ranges(files: Iterable[Path]) -> dict[str, list[float]]:
    """The least and greatest value in each deep mode. Decoding them all finds a broken file."""

    def measure(file: Path) -> tuple[str, float, float] | None:
        image, mode = _decode(file, 1)
        if mode not in (*USUAL_LEVELS, DEEP_COLOUR):
            return None
        pixels = np.asarray(image)[..., :3] if mode == DEEP_COLOUR else np.asarray(image)
        if not np.isfinite(pixels).all():
            raise UserError(f"{file} holds NaN or infinite values. Replace them with numbers.")
        return mode, float(pixels.min()), float(pixels.max())

    ranges: dict[str, list[float]] = {}
    rest = iter(files)
    with ThreadPoolExecutor() as pool:
        while batch := list(itertools.islice(rest, 1024)):  # map() would queue every file at once
            for mode, low, high in filter(None, pool.map(measure, batch)):
                known = ranges.get(mode, [low, high])
                ranges[mode] = [min(low, known[0]), max(high, known[1])]
    return ranges


def fitting_levels(ranges: Levels) -> dict[str, list[float]]:
    """One scale for all images of a mode, so that a dark image stays darker than a bright one."""
    levels: dict[str, list[float]] = {}
    for mode, (low, high) in ranges.items():
        tops = [*([1] if mode == "F" else []), *(2**bits for bits in (8, 10, 12, 14, 16))]
        fitting = [top for top in tops if low >= 0 and (high < top or high == top == 1)]
        levels[mode] = [0, fitting[0]] if fitting else [low, high if high > low else low + 1]
    return levels


def _decode(file: Path, size: int) -> tuple[Image.Image, str]:
    try:
        with Image.open(file) as stored:
            stored.draft(None, (2 * size, 2 * size))  # JPEG decodes faster at a smaller scale
            deep_colour = stored.mode.startswith("RGB") and any(
                f"{stored.mode};16" in str(tile) for tile in stored.tile
            )
            image = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"{file} is not a whole image ({error}). Replace or remove it.") from None
    return image, DEEP_COLOUR if deep_colour else image.mode[:4]
