"""The one check before a command writes a file that the user has named."""

import argparse
import glob
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from isotrain.config import Config
from isotrain.errors import UserError

_OUTPUT_SUFFIXES = (".csv", ".jsonl", ".md", ".pdf", ".png", ".safetensors", ".svg")
# What a run or a sweep itself writes under those suffixes, at the top of its folder.
_OWN = ["metrics.jsonl", "fingerprints.jsonl", "model.safetensors", "curves.png", "keys.png"]
_OWN += ["leaderboard.csv", "seeds.csv"]


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace a file that exists")


def check_output(file: Path, force: bool, configs: Iterable[Config]) -> None:
    """Refuse a run's own files and the inputs that `configs` name. Ask before replacing others."""
    if _belongs_to_a_run(file.resolve()):
        raise UserError(f"{file} is in a checkpoint, or is a run's own. Name another file.")
    if not file.exists():
        return
    if file.is_dir():
        raise UserError(f"{file} is a folder. Name a file.")
    for config in configs:
        if any(path.exists() and path.samefile(file) for path in _inputs(config)):
            raise UserError(f"{file} is an input of the run, and is never replaced. Name another.")
    if force:
        return
    if not sys.stdin.isatty():
        raise UserError(f"{file} exists. Name another file, or replace it with --force.")
    if input(f"Replace {file}? [y/N] ").strip().lower() not in ("y", "yes"):
        raise UserError(f"{file} was left as it is.")


def _belongs_to_a_run(file: Path) -> bool:
    if any(file.parent.glob("rank-?????*.safetensors")):
        return True
    for folder in file.parents:
        is_run = (folder / "config.yaml").exists() and (folder / "summary.json").exists()
        if is_run or (folder / "sweep.json").exists():
            top, *below = file.relative_to(folder).parts
            if top in (*_OWN, "checkpoints"):
                return True
            # Only at its top may a folder hold what a user wrote there before.
            return file.exists() and bool(below or file.suffix not in _OUTPUT_SUFFIXES)
    return False


def _inputs(config: Config) -> Iterator[Path]:
    """The files that the data, the model and init_from name, by path, folder or pattern."""
    for text in _texts([config.data, config.model, config.init_from]):
        if text == config.run_dir:
            continue
        path = os.path.expanduser(text)
        for found in [path] if os.path.exists(path) else glob.glob(path, recursive=True):
            yield Path(found)
            for parent, _, names in os.walk(found):
                yield from (Path(parent, name) for name in names)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str) and value.strip("/*") and "\0" not in value:
        yield value  # a separator such as "/" names no input
