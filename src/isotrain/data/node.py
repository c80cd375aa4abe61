"""From a `data` node of the config to a `Data`."""

from typing import Any

from isotrain.config import targets
from isotrain.data.base import as_data
from isotrain.data.contract import Data
from isotrain.training.seeds import reseed

_SPLITTING = ("val_fraction", "folds", "fold")


def check_node(node: dict[str, Any], key: str = "data") -> None:
    """Without reading anything."""
    targets.check(_parted(node, key)[0], key)


def from_node(node: dict[str, Any], seed: int, key: str = "data") -> Data:
    own, splitting = _parted(node, key)
    targets.check(own, key, offered=("seed",))
    reseed("data", seed)
    return as_data(targets.instantiate(own, key, seed=seed), **splitting, seed=seed)


def _parted(node: dict[str, Any], key: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """A plain data set knows nothing of validation, and is split for it."""
    named = targets.parameters(targets.locate(node, key))
    # One that takes **kwargs has always received keys such as `fold`.
    open_ended = any(p.kind is p.VAR_KEYWORD for p in named.values())
    ours = [n for n in _SPLITTING if n not in named and (n == "val_fraction" or not open_ended)]
    splitting = {name: node[name] for name in (*ours, "val_fraction") if name in node}
    taken = any(name in ours for name in node)
    return {n: value for n, value in node.items() if n not in ours} if taken else node, splitting


def uses_own_alphabet(node: dict[str, Any]) -> bool:
    """Whether the ids depend on which characters this very data has."""
    sources = node.get("sources") if node.get("tokenizer") is None else None
    nodes = sources.values() if isinstance(sources, dict) else [node]
    return any(isinstance(one, dict) and one.get("tokenizer") == "characters" for one in nodes)
