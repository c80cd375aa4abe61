"""Find a model's blocks: the modules whose parameters stage 3 gathers together."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from torch import nn

from .errors import ZeroError

BlockNames = str | Iterable[str | nn.Module | type[nn.Module]] | None
Named = Iterator[tuple[str, nn.Module]]


def find_blocks(model: nn.Module, names: BlockNames = None) -> dict[str, nn.Module]:
    """The blocks by name, in registration order.

    By default they are the children of the outermost ModuleLists, or failing that of the outermost
    Sequentials. `names` holds module names (globs will do), class names, classes or modules.
    """
    if names is not None:
        return _callable(_named(model, [names] if isinstance(names, str) else list(names)))
    listed = _callable(children_of(model, nn.ModuleList))
    return listed or _callable(children_of(model, nn.Sequential))


def children_of(module: nn.Module, container: type, prefix: str = "") -> Named:
    """The children of the outermost modules of one class."""
    for name, child in module.named_children():
        if isinstance(module, container):
            yield prefix + name, child
        else:
            yield from children_of(child, container, f"{prefix}{name}.")


def callers_of(model: nn.Module, blocks: Iterable[str]) -> list[nn.Module]:
    """The modules above these blocks that have a `forward`."""
    paths = (name.split(".") for name in blocks)
    above = dict.fromkeys(".".join(path[:depth]) for path in paths for depth in range(len(path)))
    modules = dict.fromkeys(model.get_submodule(name) for name in above)
    return [module for module in modules if type(module).forward is not nn.Module.forward]


def parameter_homes(model: nn.Module, blocks: dict[str, nn.Module]) -> dict[int, str | None]:
    """By a parameter's id, the one block that holds it; None if it is outside or shared."""
    inside: dict[nn.Module, set[str | None]] = {}
    for name, block in blocks.items():
        for module in block.modules():
            inside.setdefault(module, set()).add(name)
    homes: dict[int, set[str | None]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            homes.setdefault(id(parameter), set()).update(inside.get(module, {None}))
    return {key: names.pop() if len(names) == 1 else None for key, names in homes.items()}


def _named(model: nn.Module, wanted: list) -> Named:
    modules = list(model.named_modules())[1:]
    chosen = set()
    for entry in wanted:
        matches = {name for name, module in modules if _matches(entry, name, module)}
        if not matches:
            examples = ", ".join(name for name, _ in list(model.named_children())[:8])
            raise ZeroError(f"No module matches the block {entry!r}. The model has: {examples}.")
        chosen |= matches
    outer = None
    for name, module in modules:
        if name in chosen and not (outer and name.startswith(outer)):
            outer = name + "."
            yield name, module


def _matches(entry: object, name: str, module: nn.Module) -> bool:
    if isinstance(entry, str):
        return fnmatchcase(name, entry) or type(module).__name__ == entry
    return isinstance(module, entry) if isinstance(entry, type) else module is entry


def _callable(candidates: Named) -> dict[str, nn.Module]:
    """Drop repeats and modules without parameters, and open containers that have no forward."""
    blocks: dict[nn.Module, str] = {}
    for name, module in candidates:
        if type(module).forward is nn.Module.forward:
            children = ((f"{name}.{key}", child) for key, child in module.named_children())
            for inner_name, inner in _callable(children).items():
                blocks.setdefault(inner, inner_name)
        elif next(module.parameters(), None) is not None:
            blocks.setdefault(module, name)
    return {name: module for module, name in blocks.items()}
