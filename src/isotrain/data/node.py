"""From a `data` node of the config to a `Data`."""

from dataclasses import fields, replace
from typing import Any

from isotrain.config import targets
from isotrain.data import origin
from isotrain.data.base import as_data
from isotrain.data.contract import Data
from isotrain.data.inputs import hash_inputs, users_files
from isotrain.data.splits import Splitter
from isotrain.training.seeds import reseed

MIX = "isotrain.data.mix.mix"


def check_node(node: dict[str, Any], key: str = "data") -> None:
    """Without reading anything."""
    targets.check(_parted(node, key)[0], key)


def from_node(
    node: dict[str, Any], seed: int, key: str = "data", model_config: dict[str, Any] | None = None
) -> Data:
    own, splitting = _parted(node, key)
    targets.check(own, key, injected=("seed", "model_config"))
    reseed("data", seed)
    with origin.building(key) as building:
        built = targets.instantiate(own, key, seed=seed, model_config=model_config)
        data = as_data(built, **splitting, seed=seed)
    found = building.origin
    # Data that brings a fingerprint declares that it covers all the content.
    if not (isinstance(built, Data) and built.fingerprint):
        found.files |= hash_inputs(own, building.opened)
    times = (file.stat().st_mtime for file in users_files(building.opened) if file.exists())
    found.modified = max([found.modified, *times])
    return replace(data, origin=found)


def _parted(node: dict[str, Any], key: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The target's arguments, and the keys by which a plain data set is split for it."""
    named = targets.parameters(targets.locate(node, key))
    ours = [field.name for field in fields(Splitter) if field.name not in named]
    if any(p.kind is p.VAR_KEYWORD for p in named.values()):
        ours = [name for name in ours if name not in ("folds", "fold")]  # common in **kwargs
    splitting = {n: node[n] for n in (*ours, "val_fraction") if n in node and n != "keep_overlap"}
    taken = any(name in ours for name in node)
    return {n: value for n, value in node.items() if n not in ours} if taken else node, splitting


def sources_of(node: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A mixture's nodes by name. Other data has none, whatever its arguments are called."""
    sources = node.get("sources") if node.get("_target_") == MIX else None
    return {name: one for name, one in (sources or {}).items() if isinstance(one, dict)}


def uses_own_alphabet(node: dict[str, Any]) -> bool:
    """Whether the ids depend on which characters this very data has."""
    nodes = [node] if node.get("tokenizer") else sources_of(node).values()
    return any(one.get("tokenizer") == "characters" for one in nodes)
