"""Several data sets with weights, as one."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from isotrain.config import targets
from isotrain.data.base import IGNORE, fingerprint, named_sets
from isotrain.data.cache import cached
from isotrain.data.contract import Data
from isotrain.data.node import MIX, check_node, from_node, uses_own_alphabet
from isotrain.data.stream import Stream
from isotrain.data.tokenizers import Characters
from isotrain.data.weights import own_weights
from isotrain.errors import UserError
from isotrain.training.order import Mixture, OwnBatches

_HOW = "+data@data.sources.NAME=text +data.sources.NAME.weight=1"


def mix(
    sources: dict[str, Any],
    seed: int,
    tokenizer: str | None = None,
    model_config: dict[str, Any] | None = None,
) -> Data:
    """Each source is a whole `data` node with a `weight`. `tokenizer` replaces theirs."""
    weights = {name: _weight(name, node) for name, node in sources.items()}
    if not any(weights.values()):
        raise UserError(f"data=mix needs a source with a weight above 0. Add one: {_HOW}")
    nodes = {n: {k: v for k, v in sources[n].items() if k != "weight"} for n in sorted(sources)}
    for name, node in nodes.items():
        check_node(node, f"data.sources.{name}")

    def built(tokenizer: str | None) -> dict[str, Data]:
        return {
            name: _source(name, node, tokenizer, seed, model_config) for name, node in nodes.items()
        }

    if uses_own_alphabet({"_target_": MIX, "tokenizer": tokenizer, "sources": nodes}):
        named = {node["tokenizer"] for node in nodes.values() if "tokenizer" in node}
        tokenizer = _joint_alphabet(built(tokenizer)) if tokenizer or len(named) == 1 else None
    parts = built(tokenizer)
    coders = {name: part.tokenizer for name, part in parts.items() if part.tokenizer}
    if len({coder.identity for coder in coders.values()}) > 1:
        raise UserError(
            f"The sources {', '.join(coders)} differ in their tokenizers. Set data.tokenizer."
        )
    info = _joint_info(parts)

    def split(role: str) -> dict[str, Any]:
        return {
            f"{name}-{own}" if own else name: _Tagged(dataset, name)
            for name, part in parts.items()
            for own, dataset in named_sets(getattr(part, role)).items()
        }

    collates = {name: part.collate for name, part in parts.items()}
    return Data(
        Mixture(split("train"), weights),
        split("val") or None,
        info,
        functools.partial(_collate, collates=collates, pad_id=info.get("pad_id", 0)),
        max(coders.values(), key=lambda coder: getattr(coder, "for_chats", False), default=None),
        fingerprint({name: part.fingerprint for name, part in parts.items()}),
        split("test") or None,
    )


def _weight(name: str, node: Any) -> float:
    if not isinstance(node, dict) or "_target_" not in node or "weight" not in node:
        raise UserError(f"data.sources.{name} must be a whole data node with a weight: {_HOW}")
    if not (type(node["weight"]) in (int, float) and 0 <= node["weight"] < float("inf")):
        raise UserError(f"data.sources.{name}.weight must be 0 or more, not {node['weight']!r}.")
    return node["weight"]


def _source(
    name: str, node: dict[str, Any], tokenizer: str | None, seed: int, model_config: dict | None
) -> Data:
    key = f"data.sources.{name}"
    if tokenizer and "tokenizer" in targets.parameters(targets.locate(node, key)):
        node = node | {"tokenizer": tokenizer}
    try:
        data = from_node(node, seed, key, model_config)
    except UserError as error:
        raise UserError(str(error) if key in str(error) else f"{key}: {error}") from None
    parts = [data.train, *named_sets(data.val).values()]
    has_order = any(isinstance(part, Stream | Mixture | OwnBatches) for part in parts)
    if has_order or data.transform_batch or own_weights(data.train) is not None:
        raise UserError(
            f"{key} is a stream or a mixture, or has `weights`, `batches` or `transform_batch`. "
            "A source cannot."
        )
    return data


def _joint_alphabet(parts: dict[str, Data]) -> str:
    """The folder of a tokenizer that has the characters of all sources."""
    alphabets = (getattr(part.tokenizer, "alphabet", "") for part in parts.values())
    alphabet = "".join(sorted(set("".join(alphabets))))

    def save(folder: Path) -> None:
        Characters(alphabet).save(folder)

    return str(cached(["joint alphabet", alphabet], [], save)[0])


def _joint_info(parts: dict[str, Data]) -> dict[str, Any]:
    info: dict[str, Any] = {}
    for name, part in parts.items():
        for key, value in part.info.items():
            if key == "seq_len":
                info[key] = max(value, info.get(key, 0))
            elif info.setdefault(key, value) != value:
                raise UserError(
                    f"data.sources.{name} has {key}={value!r:.80}, and another source "
                    f"{info[key]!r:.80}. One model cannot take both."
                )
    return info


class _Tagged:
    """Its samples say which source's `collate` they need."""

    def __init__(self, dataset: Any, source: str) -> None:
        self.dataset, self.source = dataset, source

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def lengths(self) -> Any:
        return self.dataset.lengths

    def __getitem__(self, index: int) -> tuple[str, Any]:
        return self.source, self.dataset[index]


def _collate(samples: list[tuple[str, Any]], collates: Mapping[str, Callable], pad_id: int) -> Any:
    sources, plain = [source for source, _ in samples], [sample for _, sample in samples]
    if len(set(sources)) == 1:
        return collates[sources[0]](plain)
    batches = [collates[source]([sample]) for source, sample in samples]
    if not all(isinstance(batch, Mapping) and "tokens" in batch for batch in batches):
        return collates[min(sources)](plain)  # sources of another kind have samples of one form
    rows = [{name: values[0] for name, values in batch.items()} for batch in batches]
    if any("position_ids" in row for row in rows):  # some source is packed
        rows = [{"position_ids": torch.arange(len(row["tokens"]))} | row for row in rows]
    if len({frozenset(row) for row in rows}) > 1:
        raise UserError(f"The sources {', '.join(sorted(set(sources)))} give batches that differ.")
    fill = {"tokens": pad_id, "targets": IGNORE}
    return {
        name: pad_sequence([row[name] for row in rows], True, fill.get(name, 0))
        if rows[0][name].ndim
        else torch.stack([row[name] for row in rows])
        for name in rows[0]
    }
