"""The images of a Hugging Face data set, for `data=hf data.task=images`."""

from functools import partial
from pathlib import Path

from isotrain.data.cache import cached
from isotrain.data.contract import Data
from isotrain.data.images import Labelled, image_data
from isotrain.data.labels import find_classes, listed_classes, read_label
from isotrain.data.readers.record import Columns
from isotrain.data.readers.records import read_file
from isotrain.data.splits import SplitMethod, Splitter
from isotrain.errors import UserError


def hf_images(
    path: list[str],
    val_path: list[str] | None,
    test_path: list[str] | None,
    image_column: str = "image",
    label_column: str = "label",
    classes: list[str] | None = None,
    size: int = 32,
    shift: float = 0.125,
    flip: bool = False,
    val_fraction: float = 0.1,
    folds: int | None = None,
    fold: int = 0,
    split_method: SplitMethod = "stable",
    keep_overlap: bool = False,
) -> Data:
    classes = listed_classes(classes)
    unpack = partial(_unpack, image_column, label_column, bool(classes))
    splits = [unpack(files) for files in (path, val_path) if files]
    labels = list({label for _, label in splits[0]})
    classes = classes or find_classes(labels, len(splits[0]), label_column)
    test = partial(unpack, test_path, testing=True) if test_path else None
    splitter = Splitter(val_fraction, folds, fold, split_method, keep_overlap)
    return image_data(splits, test, classes, size, shift, flip, splitter)


def _unpack(
    image: str, label: str, has_classes: bool, paths: list[str], testing: bool = False
) -> Labelled:
    """Each image as a file, with its label. Those that Arrow holds are written to the cache."""
    files = list(map(Path, paths))
    columns = Columns([image], [label]) if testing else Columns([image, label])

    def build(folder: Path) -> list:
        (folder / "images").mkdir()
        listed = []
        spellings: dict = {}
        for number, record in enumerate(r for file in files for r in read_file(file, columns)):
            stored = record[image] if isinstance(record[image], dict) else {"bytes": record[image]}
            name = stored.get("path")
            if isinstance(stored.get("bytes"), bytes):
                (folder / (name := f"images/row-{number + 1}")).write_bytes(stored["bytes"])
            elif not (name and Path(name).is_absolute() and Path(name).is_file()):
                raise UserError(f"{record.where}: '{image}' holds no image and names no file.")
            listed.append([name, read_label(record, label, spellings, has_classes, testing)])
        return listed

    folder, listed = cached(["hf images", image, label, has_classes, testing], files, build)
    return [(folder / name, label) for name, label in listed]
