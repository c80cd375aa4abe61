"""Hashes of the files behind a user's own data set, whose fingerprint sees only some samples."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from isotrain.data.cache import cache_root, digest
from isotrain.data.readers.files import STRAY

MOST_LISTED = 256  # files behind one argument that get a hash each; more get one for all
# Arguments that name what training never reads, or a place to write to.
_NO_INPUT = re.compile(r"_\w+_|test_path|(cache|log|out|output|save|tmp)_(dir|folder|path)")


def hash_inputs(node: dict[str, Any], opened: Iterable[Path]) -> dict[str, str]:
    """By path: the files that the arguments name, and those that our readers `opened`."""
    groups = {text: _named_by(text) for text in _texts(node)}
    covered = {file for files in groups.values() for file in files}
    covered |= {file for text in _texts(node.get("test_path")) for file in _named_by(text)}
    if others := [f for f in users_files(opened) if f not in covered]:
        groups[os.path.commonpath(others)] = others
    hashes = {}
    for name, files in groups.items():
        if len(files) > MOST_LISTED:
            hashes[name] = digest(files)
        else:
            hashes |= {str(file): digest([file]) for file in files}
    return hashes


def users_files(files: Iterable[Path]) -> list[Path]:
    cache = cache_root()
    return [file for file in map(Path.absolute, files) if not file.is_relative_to(cache)]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [inner for name, inner in value.items() if not _NO_INPUT.fullmatch(str(name))]
    if isinstance(value, list):
        for inner in value:
            yield from _texts(inner)
    elif isinstance(value, str) and value:
        yield value


def _named_by(text: str) -> list[Path]:
    """A file, a glob's matches, or all below a folder. Most texts name nothing."""
    path = os.path.abspath(os.path.expanduser(text))
    if os.path.isfile(path):
        found: Iterable[str] = [path]
    elif os.path.isdir(path):
        # The working directory holds the code and the runs, and "/" may be a separator.
        found = [] if Path.cwd().is_relative_to(path) else _below(path)
    else:
        is_glob = "*" in text and re.search(r"\w/|\.\w", text)
        found = glob.glob(path, recursive=True) if is_glob else []
    return [Path(f) for f in sorted(found) if os.path.isfile(f) and os.access(f, os.R_OK)]


def _below(root: str) -> Iterator[str]:
    seen = {os.path.realpath(cache_root())}
    for folder, folders, names in os.walk(root, followlinks=True):
        is_run = {"config.yaml", "summary.json"} <= set(names)
        if is_run or (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(n for n in folders if not STRAY.match(n) and n != "__pycache__")
        yield from (os.path.join(folder, name) for name in names if not STRAY.match(name))
