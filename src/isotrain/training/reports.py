"""What `metrics` and `on_evaluation` return, sorted into numbers, texts, images and tables."""

import io
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from isotrain.errors import UserError

MOST_NUMBERS = 100  # a longer vector is logged as a table


class Table(NamedTuple):
    columns: list[str]
    rows: list[list[Any]]


Media = str | Image.Image | Table


def to_loggable(found: Any, hook: str, matrices_are_images: bool) -> dict[str, float | Media]:
    if found is None:
        return {}
    if not isinstance(found, Mapping):
        raise UserError(f"model.{hook} must return a dict by name, not {found!r:.80}.")
    report: dict[str, float | Media] = {}
    for name, value in found.items():
        try:
            converted = _convert(value, matrices_are_images)
        except (TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"model.{hook}: '{name}' is no number, text, image or table ({error}). "
                "See docs/models.md."
            ) from None
        if isinstance(converted, dict):
            inner = to_loggable(converted, hook, matrices_are_images)
            report |= {f"{name}/{key}": item for key, item in inner.items()}
        else:
            report[str(name)] = converted
    return report


def _convert(value: Any, matrices_are_images: bool) -> float | Media | dict:
    if isinstance(value, str | Image.Image | Table):
        return value
    if hasattr(value, "savefig"):  # a matplotlib figure
        value.savefig(file := io.BytesIO(), format="png")
        return Image.open(file).convert("RGB")
    if hasattr(value, "columns"):  # a data frame
        value = {name: list(value[name]) for name in value.columns}
    if isinstance(value, Mapping):
        if not (value and all(isinstance(column, list) for column in value.values())):
            return dict(value)
        return _table(list(value), zip(*value.values(), strict=True))
    if isinstance(value, list | tuple) and value:
        if all(isinstance(item, str) for item in value):
            return "\n\n".join(value)
        if all(isinstance(item, Mapping) for item in value):
            columns = list(dict.fromkeys(key for row in value for key in row))
            return _table(columns, ([row.get(key) for key in columns] for row in value))
        value = np.stack([_array(item) for item in value])
    array = _array(value)
    if array.size == 1:
        return float(array.item())
    if array.ndim == 1 and len(array) <= MOST_NUMBERS:
        return dict(enumerate(array))
    if array.ndim == 1 or (array.ndim == 2 and not matrices_are_images):
        rows = array.reshape(len(array), -1)
        return _table(list(range(rows.shape[1])), rows)
    return _image(array)


def _array(value: Any) -> np.ndarray:
    if torch.is_tensor(value):
        value = value.detach().cpu()
        value = value.float() if value.dtype == torch.bfloat16 else value
    if (array := np.asarray(value)).dtype.kind not in "biuf":
        raise TypeError(f"it is a {type(value).__name__}")
    return array


def _table(columns: list[Any], rows: Any) -> Table:
    def cell(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        return value if isinstance(value, int | float | None) else str(value)

    return Table(list(map(str, columns)), [list(map(cell, row)) for row in rows])


def _image(array: np.ndarray) -> Image.Image:
    """[H, W], [C, H, W] or [H, W, C]. Several, along a first axis, become a grid."""
    shape, channels = list(array.shape), (1, 3, 4)
    if array.ndim == 2 or (array.ndim == 3 and not {shape[0], shape[-1]} & set(channels)):
        array = array[..., None]
    elif shape[-3] in channels:
        array = np.moveaxis(array, -3, -1)
    if array.ndim > 4 or array.shape[-1] not in channels:
        raise ValueError(f"its shape is {shape}")
    if array.dtype != np.uint8:
        array = np.nan_to_num(array.astype(np.float32), posinf=1, neginf=0)
        low, high = min(array.min(), 0), max(array.max(), 1)  # within 0 to 1, nothing is stretched
        array = ((array - low) / (high - low) * 255).round().astype(np.uint8)
    tiles = array.reshape(-1, *array.shape[-3:])
    count, height, width, depth = tiles.shape
    across = math.ceil(math.sqrt(count))
    tiles = np.pad(tiles, [(0, -count % across), (0, 0), (0, 0), (0, 0)])
    grid = tiles.reshape(-1, across, height, width, depth).swapaxes(1, 2)
    grid = grid.reshape(-1, across * width, depth)
    return Image.fromarray(grid[..., 0] if depth == 1 else grid)
