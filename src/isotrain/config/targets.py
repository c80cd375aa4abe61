"""Check and call `_target_` nodes.

Unlike Hydra's `instantiate`, this passes plain values, leaves a constructor's own traceback alone,
and *offers* values (the vocabulary size, say) to whichever constructor names them.
"""

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, get_type_hints

from isotrain.config.parsing import parse
from isotrain.errors import UserError, suggest

_CHECKOUT = Path(__file__).resolve().parents[3]


def locate(node: dict[str, Any], key: str) -> Callable[..., Any]:
    path = parse(node.get("_target_"), str, f"{key}._target_")
    # A fork's own files lie beside train.py; an installed user's, in the working directory.
    folders = [Path.cwd(), *([_CHECKOUT] if (_CHECKOUT / "train.py").exists() else [])]
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]
    try:
        return pkgutil.resolve_name(path)
    except (ValueError, ImportError, AttributeError):
        pass
    # Import it once more to learn why: a bug inside the user's module keeps its traceback.
    module_name, _, name = path.rpartition(".")
    try:
        module = importlib.import_module(module_name or name)
    except ModuleNotFoundError as error:
        if not path.startswith(error.name or "?"):
            raise
        raise UserError(f"{key}._target_={path}: there is no module '{error.name}'.") from None
    names = [known for known in dir(module) if not known.startswith("_")]
    raise UserError(f"{key}._target_: {module_name} has no '{name}'. {suggest(name, names)}")


def parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(target).parameters)
    except ValueError:  # written in C
        return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}


def check(node: Any, key: str, offered: Collection[str] | None = None, positional: int = 0) -> None:
    """Compare every node under `node` with its target's signature, building nothing.

    Missing arguments are reported only once it is known what will be `offered`.
    """
    if isinstance(node, list | dict):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            check(child, f"{key}.{name}", offered)
    if not (isinstance(node, dict) and "_target_" in node):
        return
    target = locate(node, key)
    signature = list(parameters(target).values())
    open_ended = any(p.kind is p.VAR_KEYWORD for p in signature)
    named = [p for p in signature if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    named = named[positional + len(node.get("_args_", ())) :]
    hints = _hints(target)
    for name, value in _arguments(node).items():
        if name not in [p.name for p in named] and not open_ended:
            hint = suggest(name, [p.name for p in named])
            raise UserError(f"{key}.{name}: {node['_target_']} has no such argument. {hint}")
        # Libraries are often looser than their annotations about null and about containers.
        if name in hints and not isinstance(value, list | dict | None):
            node[name] = parse(value, hints[name], f"{key}.{name}")
    if offered is not None and not node.get("_partial_"):
        for p in named:
            if p.default is p.empty and p.name not in node and p.name not in offered:
                data = " or choose `data=` that supplies it" if key.startswith("model") else ""
                advice = f"set +{key}.{p.name}=...{data}"
                raise UserError(f"{node['_target_']} needs '{p.name}': {advice}")


def instantiate(node: Any, key: str, *args: Any, **offered: Any) -> Any:
    """Build `node`, innermost first. A value from YAML wins over an offered one, unless null."""
    if isinstance(node, list):
        return [instantiate(item, key, **offered) for item in node]
    if not isinstance(node, dict):
        return node
    built = {k: instantiate(v, f"{key}.{k}", **offered) for k, v in _arguments(node).items()}
    if "_target_" not in node:
        return built
    target = locate(node, key)
    args += tuple(instantiate(node.get("_args_", []), key, **offered))
    for name in list(parameters(target))[len(args) :]:
        if name in offered and built.get(name) is None:
            built[name] = offered[name]
    if node.get("_partial_"):
        return functools.partial(target, *args, **built)
    return target(*args, **built)


def _arguments(node: dict[str, Any]) -> dict[str, Any]:
    hydras = ("_target_", "_args_", "_partial_", "_convert_")
    return {name: value for name, value in node.items() if name not in hydras}


def _hints(target: Any) -> dict[str, Any]:
    try:
        function = target.__init__ if inspect.isclass(target) else target
        return get_type_hints(function, include_extras=True)
    except (NameError, TypeError):  # annotations that only a type checker can resolve
        return {}
