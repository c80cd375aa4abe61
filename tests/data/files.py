"""Small data files, written from a dict of names and contents."""

import io
import json

import numpy as np
from PIL import Image


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(root)


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def notes(first, count=4):
    numbers = range(first, first + count)
    return jsonl({"text": f"note {n}", "label": ["ham", "spam"][n % 2]} for n in numbers)


def numbers_in(dataset):
    """Which of `notes` a labelled data set holds."""
    return [int(bytes(ids.tolist()).split()[1]) for ids, _ in dataset]


def picture(pixels, kind="TIFF"):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, kind)
    return stream.getvalue()


def pictures(*folders):
    """Two in each folder, all different, as bytes that no library's version changes."""
    names = [f"{folder}/{number}.ppm" for folder in folders for number in range(2)]
    return {n: b"P6 2 2 255 " + bytes(range(12 * i, 12 * i + 12)) for i, n in enumerate(names)}


def greys(dataset):
    """The 8-bit values of each image's first channel."""
    return [np.rint((sample["inputs"][0].numpy() + 1) * 127.5).astype(int) for sample in dataset]
