"""What it takes to tell, a year on, which code made a run. Imports no torch."""

import contextlib
import inspect
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from isotrain.config import Config, flatten, targets

_NEW_FILES = ("*.py", ":(glob)**/conf/**/*.yaml")  # those that git does not track yet
_MOST_NEW_FILES = 200


def provenance(config: Config | None = None) -> dict[str, Any]:
    """Versions, and the `git_commit`, `git_root` and uncommitted `diff` of the user's code."""
    found = {"python": sys.version.split()[0]}
    for name in ("isotrain", "torch", "accelerate", "hydra-core", "wandb"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return {"versions": found, **_code_state(config)}


def is_installed(file: Path) -> bool:
    in_python = file.is_relative_to(Path(inspect.__file__).parent)
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def _code_state(config: Config | None) -> dict[str, Any]:
    for folder in dict.fromkeys(file.parent for file in _code(config) if not is_installed(file)):
        describe = ("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")
        if commit := _git(folder, *describe).decode().strip():
            root = Path(_git(folder, "rev-parse", "--show-toplevel").decode().rstrip("\n"))
            diff = ("diff", "--no-color", "--no-ext-diff", "--src-prefix=a/", "--dst-prefix=b/")
            new = _git(root, "ls-files", "-z", "--others", "--exclude-standard", *_NEW_FILES)
            patch = _git(root, *diff, "HEAD") + b"".join(
                _git(root, *diff, "--no-index", "--", "/dev/null", name)
                for name in new.split(b"\0")[:-1][:_MOST_NEW_FILES]
            )
            commit = commit.removesuffix("-dirty") + "-dirty" * bool(patch)
            return {"git_commit": commit, "git_root": str(root), "diff": patch}
    return {"git_commit": None, "git_root": None, "diff": b""}


def _code(config: Config | None) -> Iterator[Path]:
    """The user's own `_target_`s first, then the script, then this package if it is a checkout."""
    groups = ("model", "data", "optimizer", "scheduler") if config else ()
    nodes = flatten({group: getattr(config, group) for group in groups})
    for key, path in nodes.items():
        if key.endswith("._target_") and not str(path).startswith(f"{__name__.partition('.')[0]}."):
            with contextlib.suppress(Exception):  # under `_recursive_: false` it may be anything
                yield Path(inspect.getfile(targets.locate({"_target_": path}, key))).resolve()
    if sys.argv[0].endswith(".py"):
        yield Path(sys.argv[0]).resolve()
    yield Path(__file__).resolve()


def _git(folder: Path, *arguments: str | bytes) -> bytes:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            ["git", *arguments], cwd=folder, capture_output=True, timeout=30
        ).stdout
    return b""
