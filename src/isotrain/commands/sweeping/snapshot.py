"""A sweep's own copy of conf/, from which all of its trials are composed."""

import os
from pathlib import Path

from isotrain.files import replacing

Files = dict[str, bytes]


def read(folder: str | Path) -> Files:
    """The YAML files under a folder, by relative path."""
    files = {}
    for parent, children, names in os.walk(folder, followlinks=True):
        if ".lock" in names:  # a run or a sweep that lies inside a --config-dir
            children.clear()
            continue
        children[:] = [child for child in children if not child.startswith(".")]
        for file in (Path(parent, name) for name in names):
            if file.suffix == ".yaml" and file.is_file():
                files[str(file.relative_to(folder))] = file.read_bytes()
    return files


def write(files: Files, folder: Path, replace: bool = False) -> Path:
    """Add the files that the folder lacks, each whole or not at all."""
    for name, content in files.items():
        if not (file := folder / name).exists() or replace:
            with replacing(file) as draft:
                draft.write_bytes(content)
    return folder


def edited(live: Files, kept: Files) -> list[str]:
    return sorted(name for name in kept if live.get(name) != kept[name])
