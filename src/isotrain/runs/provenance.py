"""What it takes to tell, a year on, which code made a run. Imports no torch."""

import ast
import contextlib
import functools
import hashlib
import inspect
import os
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from isotrain import paths
from isotrain.config import Config, flatten
from isotrain.files import writing
from isotrain.runs import trust

_LIBRARIES = (
    "isotrain torch accelerate hydra-core wandb transformers peft datasets bitsandbytes trl"
)


def provenance(config: Config | None = None) -> dict[str, Any]:
    """Versions, and the `git_commit` and `git_root` of the user's code."""
    found = {"python": sys.version.split()[0]}
    for name in _LIBRARIES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return {"versions": found, **_commit(config)}


def is_installed(file: Path) -> bool:
    in_python = file.is_relative_to(Path(inspect.__file__).parent)
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def own_modules(config: Config) -> dict[str, Path]:
    """The user's modules that this process has imported, by their paths as they were imported.

    Of a checkout's engine, the files of the config's models count too, since people edit them.
    """
    models = {path.rpartition(".")[0] for path in _targets(config.model)}
    found: dict[str, Path] = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if inspect.ismodule(module) else None
        is_engine = name.partition(".")[0] == "isotrain" and name not in models
        if isinstance(file, str) and file.endswith(".py") and not (is_engine or name[:2] == "__"):
            path = name.replace(".", "/") + (
                "/__init__.py" if file.endswith("__init__.py") else ".py"
            )
            is_plain = "-packages/" not in file and f"/{file}".endswith(f"/{path}")
            if is_plain and not is_installed(Path(file)) and os.path.exists(file):
                as_imported(found.setdefault(path, Path(file).absolute()))
    return dict(sorted(found.items()))


@functools.cache
def as_imported(file: Path) -> bytes:
    """A module as this process first saw it. Forked workers inherit that with the import."""
    return file.read_bytes()


def digest(source: bytes) -> str:
    """Of a module, without its comments and its formatting."""
    with contextlib.suppress(SyntaxError, ValueError):  # it is being edited
        source = ast.unparse(ast.parse(source)).encode()
    return hashlib.sha256(source).hexdigest()[:16]


def edited_modules(code: Mapping[str, str]) -> list[str]:
    """The recorded modules that an import would find with other content. It imports none."""
    found = {path: find_module(path) for path in code}
    return [
        path for path, file in found.items() if file and digest(file.read_bytes()) != code[path]
    ]


def find_module(path: str) -> Path | None:
    paths.extend_sys_path()
    return next(filter(Path.is_file, (Path(folder, path) for folder in sys.path)), None)


def copy_modules(modules: Mapping[str, Path], folder: Path) -> None:
    """What git ignores stays out, since that is where people keep their credentials."""
    ignored = set()
    for parent in {file.parent for file in modules.values()}:
        names = [file.name for file in modules.values() if file.parent == parent]
        ignored |= {parent / name for name in _git(parent, "check-ignore", *names).splitlines()}
    with writing(folder):
        for path, file in modules.items():
            if file not in ignored:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).unlink(missing_ok=True)
                (folder / path).touch(file.stat().st_mode & 0o666 | 0o200)
                (folder / path).write_bytes(as_imported(file))
                trust.record(as_imported(file))


def defining_files(values: Any) -> set[str]:
    """The paths under which the modules of these nodes' targets would be recorded."""
    modules = (path.rpartition(".")[0].replace(".", "/") for path in _targets(values))
    return {module + ending for module in modules for ending in (".py", "/__init__.py")}


def _commit(config: Config | None) -> dict[str, Any]:
    """Of the user's own `_target_`s, or else the script, or else this package in a checkout."""
    named = (
        sys.modules.get(path.rpartition(".")[0]) for path in _targets(config and config.plain())
    )
    files = [vars(m).get("__file__") for m in named if m and not m.__name__.startswith("isotrain.")]
    files += [*([sys.argv[0]] if sys.argv[0].endswith(".py") else []), __file__]
    for file in (Path(name).resolve() for name in files if name):
        if not is_installed(file) and (
            commit := _git(file.parent, "rev-parse", "--verify", "HEAD")
        ):
            root = _git(file.parent, "rev-parse", "--show-toplevel")
            new = ("ls-files", "--others", "--exclude-standard", "*.py", ":(glob)**/conf/**/*.yaml")
            dirty = _git(Path(root), "status", "--porcelain", "-uno") or _git(Path(root), *new)
            return {"git_commit": commit + "-dirty" * bool(dirty), "git_root": root}
    return {"git_commit": None, "git_root": None}


def _targets(values: Any) -> list[str]:
    flat = flatten(values or {})
    return [str(path) for key, path in flat.items() if key.endswith("_target_") or key == "loop"]


def _git(folder: Path, *arguments: str) -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, timeout=30)
        return os.fsdecode(done.stdout).strip()
    return ""
