"""Check and call `_target_` nodes.

Unlike Hydra's `instantiate`, this passes plain values, leaves a constructor's own traceback alone,
and injects values (the vocabulary size, say) into whichever constructor names them.
"""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any, get_type_hints

from omegaconf import OmegaConf

from isotrain import paths
from isotrain.config import notebook, secrets
from isotrain.config.parsing import fits_in_yaml, parse
from isotrain.errors import UserError, suggest

SPECIAL_KEYS = ("_target_", "_args_", "_partial_", "_convert_", "_recursive_", "_info_", "_lr_")
where_code_was = ContextVar("where_code_was", default="")  # of the stored run that is open


def locate(node: dict[str, Any], key: str) -> Callable[..., Any]:
    path = parse(node.get("_target_"), str, f"{key}._target_")
    paths.extend_sys_path()
    notebook.restore()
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
        missing = f"there is no module '{error.name}'.{where_code_was.get()}"
        raise UserError(f"{key}._target_={path}: {missing}") from None
    if module_name == "__main__":
        raise UserError(
            f"{key}._target_={path} is not defined here. Use the script or notebook that defines "
            f"{name}, or move it to a .py file."
        )
    names = [known for known in dir(module) if not known.startswith("_")]
    hint = suggest(name, names) + where_code_was.get()
    raise UserError(f"{key}._target_: {module_name} has no '{name}'. {hint}")


def parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(target).parameters)
    except ValueError:  # written in C
        return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}


def check(
    node: Any, key: str, injected: Collection[str] | None = None, positional: int = 0
) -> None:
    """Compare every node under `node` with its target's signature, building nothing.

    Missing arguments are reported only once it is known what will be `injected`.
    """
    if isinstance(node, dict) and injected is not None:
        injected = _accepted(node, key, dict.fromkeys(injected))
    for name, child in _children(node, key):
        check(child, f"{key}.{name}", injected)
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
        is_plain = not (isinstance(value, list | dict | None) or secrets.variables(value))
        if is_plain and fits_in_yaml(hints.get(name)):
            node[name] = parse(value, hints[name], f"{key}.{name}")
    if injected is not None and not node.get("_partial_"):
        for p in named:
            if p.default is p.empty and p.name not in node and p.name not in injected:
                data = " or choose `data=` that supplies it" if key.startswith("model") else ""
                advice = f"set +{key}.{p.name}=...{data}"
                raise UserError(f"{node['_target_']} needs '{p.name}': {advice}")


def instantiate(node: Any, key: str, *args: Any, **injected: Any) -> Any:
    """Build `node`, innermost first. A value from YAML wins over an injected one, unless null."""
    if isinstance(node, list):
        return [instantiate(item, key, **injected) for item in node]
    if not isinstance(node, dict):
        return secrets.revealed(node, key)
    injected = _accepted(node, key, injected)

    def child(name: str, value: Any) -> Any:
        if _is_recursive(node, key):
            return instantiate(value, f"{key}.{name}", **injected)
        # As in Hydra, the constructor gets a config that it can instantiate by itself.
        value = secrets.revealed(value, f"{key}.{name}")
        plain = node.get("_convert_", "none") != "none" or not isinstance(value, list | dict)
        return value if plain else OmegaConf.create(value)

    built = {name: child(name, value) for name, value in _arguments(node).items()}
    if "_target_" not in node:
        return built
    target = locate(node, key)
    args += tuple(child("_args_", value) for value in node.get("_args_", []))
    built |= _wanted(target, built, len(args), injected)
    if node.get("_partial_"):
        return functools.partial(target, *args, **built)
    return target(*args, **built)


def derive(node: Any, key: str) -> None:
    """Let each target that has a `derive(node)` fix what its node leaves open, such as a commit."""
    for name, child in _children(node, key):
        derive(child, f"{key}.{name}")
    if isinstance(node, dict) and "_target_" in node:
        hook = getattr(locate(node, key), "derive", None)
        if callable(hook) and list(parameters(hook)) == ["node"]:
            node |= hook(secrets.revealed(node, key))


def filled_in(node: Any, key: str, injected: dict[str, Any]) -> dict[str, Any]:
    """The injected values that `instantiate` would pass, under the keys that they would have."""
    found = {}
    if isinstance(node, dict):
        injected = _accepted(node, key, injected)
        if "_target_" in node:
            wanted = _wanted(locate(node, key), node, len(node.get("_args_", ())), injected)
            found = {f"{key}.{name}": value for name, value in wanted.items()}
    for name, child in _children(node, key):
        found |= filled_in(child, f"{key}.{name}", injected)
    return found


def _wanted(target: Any, given: dict, positional: int, injected: dict[str, Any]) -> dict[str, Any]:
    names = list(parameters(target))[positional:]
    return {name: injected[name] for name in names if name in injected and given.get(name) is None}


def _accepted(node: dict[str, Any], key: str, injected: dict[str, Any]) -> dict[str, Any]:
    """`_info_: false`, or a list of names, limits what a node and those inside it receive."""
    wish = parse(node.get("_info_", True), bool | list[str], f"{key}._info_")
    if isinstance(wish, bool):
        return injected if wish else {}
    if unknown := [name for name in wish if name not in injected]:
        hint = suggest(unknown[0], injected)
        raise UserError(f"{key}._info_ names '{unknown[0]}', which it is not offered. {hint}")
    return {name: injected[name] for name in wish}


def _children(node: Any, key: str) -> list[tuple[Any, Any]]:
    if isinstance(node, dict):
        return list(node.items()) if _is_recursive(node, key) else []
    return list(enumerate(node)) if isinstance(node, list) else []


def _is_recursive(node: dict[str, Any], key: str) -> bool:
    return parse(node.get("_recursive_", True), bool, f"{key}._recursive_")


def _arguments(node: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in node.items() if name not in SPECIAL_KEYS}


def _hints(target: Any) -> dict[str, Any]:
    try:
        function = target.__init__ if inspect.isclass(target) else target
        return get_type_hints(function, include_extras=True)
    except (NameError, TypeError):  # annotations that only a type checker can resolve
        return {}
