"""A Hugging Face data set, by name or from disk. Its Arrow files go to the built-in readers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

from isotrain.config import targets
from isotrain.data.contract import Data
from isotrain.data.readers.files import log, plain, suffix
from isotrain.data.readers.records import JSON_SUFFIXES
from isotrain.data.readers.split_names import with_role
from isotrain.data.splits import SplitMethod
from isotrain.errors import UserError, require, suggest


def hf(
    path: str | None = None,
    task: Literal["text", "pairs", "chat", "labelled", "preferences", "images"] = "text",
    subset: str | None = None,
    revision: str | None = None,
    train_split: str | None = None,
    val_split: str | None = None,
    test_split: str | None = None,
    tokenizer: str = "bytes",
    val_fraction: float = 0.1,
    folds: int | None = None,
    fold: int = 0,
    split_method: SplitMethod = "stable",
    keep_overlap: bool = False,
    model_config: dict[str, Any] | None = None,
    **options: Any,
) -> Data:
    """`options` are the keys of the task's own `data=`; null leaves one at its default."""
    reader = "hf_images" if task == "images" else task
    node = {"_target_": f"{__package__}.{reader}.{reader}"}
    node |= {key: v for key, v in options.items() if v is not None}
    targets.check(node, "data")
    read: Callable[..., Data] = targets.locate(node, "data")
    splits = _load(path, subset, revision)
    names = _choose(splits, {"train": train_split, "val": val_split, "test": test_split}, folds)
    log.info(f"{path}: {', '.join(f'{role} is {name!r}' for role, name in names.items() if name)}.")
    files = [name and _files(splits[name], name, str(path), subset) for name in names.values()]

    injected: dict[str, Any] = {
        "tokenizer": tokenizer,
        "val_fraction": val_fraction,
        "folds": folds,
        "fold": fold,
    }
    injected |= {"split_method": split_method, "keep_overlap": keep_overlap}
    injected |= {"model_config": model_config}
    for name, feature in splits[names["train"]].features.items():
        if plain(name) == plain(node.get("label_column", "label")):
            injected["classes"] = getattr(feature, "names", None)
    accepted = {k: v for k, v in injected.items() if k in targets.parameters(read)}
    del node["_target_"]
    return read(path=files[0], val_path=files[1], test_path=files[2], **accepted | node)


def _load(path: str | None, subset: str | None, revision: str | None) -> dict[str, Any]:
    if path is None:
        raise UserError("data=hf needs data.path: a name on the Hugging Face hub, or a folder.")
    datasets, folder = require("datasets", "datasets"), Path(path).expanduser()
    if folder.is_file() or (path.startswith(("/", "./", "../", "~")) and not folder.is_dir()):
        raise UserError(f"{folder} is not a folder. data=hf takes one, or a name on the hub.")
    if (saved := _saved(folder)) and (subset or revision):
        raise UserError(
            f"{folder} is from save_to_disk, so it has no data.subset or data.revision."
        )
    try:
        if saved:
            loaded = datasets.load_from_disk(str(folder))
        else:
            loaded = _as_written(
                partial(datasets.load_dataset, str(folder), subset, revision=revision)
            )
    except Exception as error:  # each format and each network fault has a kind of its own
        reason = " ".join(str(error.__cause__ or error).split())
        raise UserError(f"Cannot load the data set '{path}': {reason:.400}") from None
    return dict(loaded) if isinstance(loaded, dict) else {"train": loaded}


def _as_written(load: Callable[..., Any]) -> Any:
    """`load_dataset` guesses the types of a CSV file, so that 00420 is 420 and `null` nothing."""
    datasets, loaded = require("datasets", "datasets"), load()
    first = next(iter(loaded.values()))
    if first.info.builder_name != "csv":
        return loaded
    typed = {name: f for name, f in first.features.items() if not isinstance(f, datasets.Value)}
    features = datasets.Features(dict.fromkeys(first.features, datasets.Value("string")) | typed)
    return load(features=features, keep_default_na=False, na_values={n: [""] for n in typed})


def _files(split: Any, name: str, path: str, subset: str | None) -> list[str]:
    """A split's Arrow files; or its own JSON files, whose numbers and dates Arrow rewrites."""
    datasets, folder = require("datasets", "datasets"), Path(path).expanduser()
    has_classes = any(isinstance(f, datasets.ClassLabel) for f in split.features.values())
    if (
        split.info.builder_name == "json"
        and folder.is_dir()
        and not (has_classes or _saved(folder))
    ):
        config = datasets.load_dataset_builder(str(folder), subset).config
        own = list(config.data_files[name])
        if not config.field and all(suffix(Path(file)) in JSON_SUFFIXES for file in own):
            return own
    return [file["filename"] for file in split.cache_files]


def _saved(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("dataset_dict.json", "state.json"))


def _choose(splits: dict[str, Any], wishes: dict[str, str | None], folds: int | None) -> dict:
    """The name of the split that has each role, or None."""
    free = [name for name in splits if name not in wishes.values() and len(splits[name])]
    names = {}
    for role, wish in wishes.items():
        if wish is not None and wish not in splits:
            raise UserError(f"data.{role}_split: there is no '{wish}'. {suggest(wish, splits)}")
        found = [wish] if wish else [] if role == "val" and folds else with_role(free, role)
        if len(found) > 1 or (role == "train" and not found):
            raise UserError(f"Set data.{role}_split to one of: {', '.join(found or splits)}.")
        if found and not len(splits[found[0]]):
            raise UserError(f"data.{role}_split: '{wish}' has no rows.")
        names[role] = found[0] if found else None
    return names
