"""A stored config names code to call, so one that came from elsewhere may name only some.

A config is trusted if this user's isotrain wrote those very bytes, or with `--trust`.
"""

import contextlib
import hashlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any

from isotrain import paths
from isotrain.config import targets
from isotrain.errors import UserError
from isotrain.launch.console import log


@dataclass(frozen=True)
class Consent:
    """What the user's command vouches for: everything, or the targets that it names itself."""

    trust: bool = False
    config_dir: str | None = None
    overrides: Sequence[str] = ()


consent = ContextVar("consent", default=Consent())  # noqa: B039 (it is frozen)

_NAMED = re.compile(r"""\b(?:_target_|loop)["']?\s*[:=]\s*["']?([\w.]+)""")
_PLAIN_INTERPOLATION = re.compile(r"\$\{((now|hydra|mul|div|oc\.select):[\w.,%/ -]*|[\w.]+)\}")
_RESOURCES = "account|qos|mem|constraint|gres|gpus|cpus|exclu|nodelist|reservation|time|requeue"
# These run code, or send a key or the run elsewhere, with no `_target_`.
_UNSAFE_KEY = re.compile(
    r"(^|\.)(trust|trust_remote_code|logger\.settings|checkpoint\.mirror"
    rf"|cluster\.options\.(?!{_RESOURCES})[^.]+)$"
)


@contextlib.contextmanager
def consenting(given: Consent) -> Iterator[None]:
    token = consent.set(given)
    try:
        yield
    finally:
        consent.reset(token)


def record(content: bytes) -> None:
    """Remember that this user's isotrain wrote a file with this content."""
    with contextlib.suppress(OSError):  # the run then opens as anybody else's does
        _mark(content).parent.mkdir(parents=True, exist_ok=True)
        _mark(content).touch()


def is_trusted(content: bytes) -> bool:
    return consent.get().trust or os.path.exists(_mark(content))


def _mark(content: bytes) -> Path:
    cache = Path(os.environ.get("ISOTRAIN_CACHE") or "~/.cache/isotrain").expanduser()
    return cache / "trusted" / hashlib.sha256(content).hexdigest()


def checked(values: Any, file: Path, content: bytes | None = None) -> Any:
    """The `values` that were parsed from a stored file's `content`, if they are safe to build."""
    if consent.get().trust or (content is not None and is_trusted(content)):
        return values
    if isinstance(values, dict) and isinstance(templates := values.get("interpolations"), dict):
        # The run has these values already, and keeps them.
        kept = {key: text for key, text in templates.items() if not _calls_resolver(str(text))}
        values = values | {"interpolations": kept}
    paths.extend_sys_path()
    folder = file.parent.resolve()
    if _supplies_code(folder):
        raise _refusal(file, "the working directory lies in its folder, which holds code")
    named = set(_NAMED.findall(own := _users_own_text(folder)))
    saving = values.get("checkpoint") if isinstance(values, dict) and "choices" in values else None
    if isinstance(saving, dict) and (url := saving.get("mirror")):
        values = values | {"checkpoint": saving | {"mirror": None}}
        if str(url) not in own:
            log.warning(
                f"{file} is from elsewhere: its checkpoint.mirror is off unless you set it."
            )
    for key, value in _entries(values, "", set()):
        is_target = key.rpartition(".")[2] == "_target_" or key in ("loop", "request.loop")
        if is_target and isinstance(value, str) and not _may_call(value, key, folder, named):
            raise _refusal(file, f"{key} would call {value!r:.80}")
        if isinstance(value, str) and _calls_resolver(value):
            raise _refusal(file, f"{key}={value!r:.80} could read your environment")
        if value and _UNSAFE_KEY.search(key):
            raise _refusal(file, f"it sets {key}")
    return values


def _refusal(file: Path, reason: str) -> UserError:
    return UserError(
        f"{file} was not written by your isotrain, and {reason}. If you have read it and "
        "trust it, add --trust (in Python, trust=True)."
    )


def _entries(value: Any, key: str, inside: set[int]) -> Iterator[tuple[str, Any]]:
    """Each value at any depth, with its dotted key."""
    yield key, value
    if isinstance(value, dict | list) and id(value) not in inside:  # YAML can hold a cycle
        for name, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _entries(child, f"{key}.{name}".lstrip(".+"), inside | {id(value)})


def _calls_resolver(text: str) -> bool:
    """A resolver's name can itself be interpolated, so all but a few known forms count."""
    count = 1
    while count:
        text, count = _PLAIN_INTERPOLATION.subn("x", text)
    return "${" in text


def _users_own_text(stored: Path) -> str:
    """The files of conf/, the engine's included, and the command."""
    folders = paths.conf_folders(consent.get().config_dir)
    files = [file for folder in folders for file in folder.rglob("*.yaml") if file.is_file()]
    own = [f for f in files if not (f.is_relative_to(stored) or paths.is_stored(f.parent))]
    texts = [file.read_text(errors="replace") for file in own]
    return re.sub(r"(^|\s)#.*", "", "\n".join([*texts, *consent.get().overrides]))


def _supplies_code(folder: Path) -> bool:
    """Whether the folder's files would be taken for the user's own options or modules."""
    if (root := paths.project_root()) and root.is_relative_to(folder):
        return True
    entries = [Path(entry).resolve() for entry in sys.path]
    return any(
        name.endswith((".py", ".pyc", ".so"))
        for entry in entries
        if entry.is_relative_to(folder)
        for _, _, names in os.walk(entry, followlinks=True)
        for name in names
    )


def _may_call(path: str, key: str, folder: Path, named: set[str]) -> bool:
    # An import runs code too, so these come before it.
    parts = path.split(".")
    if not all(part.isidentifier() for part in parts) or _leads_into_a_run(parts, folder):
        return False
    if path in named:
        return True
    if parts[0] in sys.stdlib_module_names or any(part.startswith("__") for part in parts[1:]):
        return False
    # What counts is where the object is defined: `my_model.os.system` is not the user's own.
    target = targets.locate({"_target_": path}, key.removesuffix("._target_"))
    return _is_building_block(target) or _is_users_own(target)


def _leads_into_a_run(parts: list[str], folder: Path) -> bool:
    """Any folder can be imported as a package, so `outputs.theirs.code` is a module's name."""
    places = [Path(entry, *parts[: n + 1]) for entry in sys.path for n in range(len(parts))]
    files = [
        Path(f"{place}{form}{suffix}")
        for place in places
        for form in ("", "/__init__")
        for suffix in all_suffixes()
    ]
    homes = [home.resolve() for file in files if os.path.isfile(file) for home in file.parents]
    return any(home == folder or paths.is_stored(home) for home in homes)


def _is_building_block(target: Any) -> bool:
    from torch import nn, optim
    from torch.utils.data import Dataset

    kinds = (nn.Module, Dataset, optim.Optimizer, optim.lr_scheduler.LRScheduler)
    return isinstance(target, type) and issubclass(target, kinds)


def _is_users_own(target: Any) -> bool:
    name = getattr(target, "__module__", None) or "builtins"
    if name.partition(".")[0] in (*sys.stdlib_module_names, "isotrain"):
        return False
    if (file := getattr(sys.modules.get(name), "__file__", None)) is None:
        return name == "__main__"  # a notebook
    return not {"site-packages", "dist-packages"} & set(Path(file).resolve().parts)
