"""The only place that knows what earlier releases stored. Imports no torch.

A stored run goes on with the defaults that it began with. When a default that decides a result
changes, add a row to `_CHANGED`. The rest of the code then has one meaning for each value.
"""

import contextlib
import json
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from omegaconf import OmegaConf

from isotrain.config import Config, load_config
from isotrain.config.direction import known_mode
from isotrain.config.request import replaced_values, typed_keys, value_at, with_values

if TYPE_CHECKING:
    from isotrain.data import Data

FORMAT = 2  # of config.yaml. Format 1 has derived values in place of those that were asked for.
REVISION = 3  # of the defaults. A run's summary has the one that it began under.


class Change(NamedTuple):
    where: str  # a pattern for a node, as "KEY TARGET". The config itself is "".
    key: str
    today: Any
    earlier: Any  # what a stored config means that lacks the key


_PRETRAINED = r".* isotrain\.models\.hf\.(CausalLM|Classifier)"
_CAUSAL_LM = r".* isotrain\.models\.hf\.CausalLM"
_ANSWERS = r".* isotrain\.data\.(chat\.chat|pairs\.pairs|hf\.hf (chat|pairs))"
_SOURCE = r"data\.sources\.[^.]+ .*"
_CHANGED = [
    Change("", "trainer.sampling", "auto", "uniform"),
    Change("", "trainer.ema_warmup", True, False),
    Change("", "trainer.micro_batch_size", "auto", 8),
    Change("", "trainer.kinds_by_shape", False, True),
    Change("", "trainer.sort_by_length", True, False),
    Change("", "checkpoint.mode", "auto", "auto"),
    Change("", "data.split_method", "stable", "shuffled"),
    Change("", "data.keep_overlap", False, True),
    Change(_SOURCE, "split_method", "stable", "shuffled"),
    Change(_SOURCE, "keep_overlap", False, True),
    Change(r".* isotrain\.data\.images\.images", "flip", False, True),
    Change(r".* isotrain\.data\.hf\.hf images", "flip", False, True),
    Change(_ANSWERS, "overlong", "refuse", "cut"),
    Change(_ANSWERS, "seq_len", None, 512),
    Change(r".* isotrain\.data\.(labelled\.labelled|hf\.hf labelled)", "seq_len", None, 128),
    Change(_PRETRAINED, "foreign_tokenizer", False, True),
    Change(_PRETRAINED, "autocast_experts", True, False),
    Change(_PRETRAINED, "lora.experts", False, True),
    Change(_CAUSAL_LM, "train_chat_tokens", True, False),
    Change(_CAUSAL_LM, "balancing_loss", True, False),
]


def stored_config(values: dict[str, Any], run: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A config of format 1, as the request and what was derived from it."""
    _fill_in(values)
    if values["checkpoint"]["mode"] == "auto" and not _known_mode(values):
        values["checkpoint"]["mode"] = _guessed_mode(run) or "auto"
    asked: dict[str, Any] = {}
    if values["choices"].get("sharding") == "auto":
        asked["sharding.strategy"] = "auto"
    share, length = value_at(values, "scheduler.warmup_ratio"), values["trainer"]["max_steps"]
    if share and value_at(values, "scheduler.warmup_steps") == math.ceil(round(share * length, 6)):
        asked["scheduler.warmup_steps"] = None
    if value_at(values, "data.tokenizer") == os.path.join(values["run_dir"] or "", "tokenizer"):
        asked["data.tokenizer"] = "characters"  # a branch's copy of its parent's alphabet
    request = with_values(values, asked)
    return request, replaced_values(values, request)


def conf_files(files: dict[str, bytes]) -> dict[str, bytes]:
    """The copy of conf/ in a sweep of an earlier revision, with the meanings that it had."""

    def migrated(name: str, text: bytes) -> bytes:
        package = re.search(rb"^# @package .*\n", text, re.M)
        own: Any = OmegaConf.to_container(OmegaConf.create(text.decode()))
        if not isinstance(own, dict):
            return text
        group = "" if package or "/" not in name else name.partition("/")[0]
        _fill_in({group: own} if group else own, is_whole=name == "train.yaml")
        return (package[0] if package else b"") + OmegaConf.to_yaml(own).encode()

    return {name: migrated(name, text) for name, text in files.items()}


def keep_defaults(config: Config, saved: Config, overrides: Sequence[str]) -> Config:
    """The command that began a run of an earlier revision, with the defaults that it had then."""
    values, stored, typed = config.plain(), saved.plain(), typed_keys(overrides)
    keys = [key for key, row in _places(values) if value_at(values, key) in (None, row.today)]
    if "_lr_" in config.model:
        keys.append("optimizer.lr")
    if (
        config.scheduler.get("warmup_steps", 0) is None
        and "scheduler.warmup_steps" not in saved.asked
    ):
        keys.append("scheduler.warmup_steps")  # format 1 does not say that it was derived
    kept = {key: value_at(stored, key, ...) for key in keys if key not in typed}
    for key in ("trainer.epochs", "trainer.max_tokens"):  # these beat a typed max_steps
        was_set = (config.choices.get("experiment") or key in typed) and not value_at(values, key)
        if was_set and "trainer.max_steps" in typed and f"{key}=null" not in overrides:
            kept[key] = value_at(stored, key)
    values = with_values(values, {key: value for key, value in kept.items() if value is not ...})
    for phase, then in zip(values["trainer"]["phases"], saved.trainer.phases, strict=False):
        if phase["scheduler"].get("warmup_steps") is None and "warmup_steps" in then.scheduler:
            phase["scheduler"]["warmup_steps"] = then.scheduler["warmup_steps"]
    return load_config(values)


def steered_wrongly(saved: Config, run: Path) -> list[str]:
    """Revision 2 guessed the monitor's direction from a part of its name."""
    guessed, right = _guessed_mode(run), _known_mode(saved.plain())
    wrong = saved.checkpoint.mode == "auto" and guessed and right and guessed != right
    return [f"checkpoint.mode: {guessed}, a wrong guess -> {right}"] if wrong else []


def edited_modules(run: Path, find: Callable[[str], Path | None]) -> list[str]:
    """Before a run recorded its code, each checkpoint had a checksum of the model's modules."""
    then = {f"{name.replace('.', '/')}.py": crc for name, crc in _meta(run).get("code", {}).items()}
    files = {path: find(path) for path in then if not path.startswith("isotrain/")}
    return [
        path for path, file in files.items() if file and zlib.crc32(file.read_bytes()) != then[path]
    ]


def data_record(stored: dict[str, Any], data: "Data", is_untouched: bool) -> dict[str, Any]:
    """A data.json from before it told what was held out. Every split was shuffled then."""
    if "cuts" in stored or stored["fingerprint"] == data.fingerprint or is_untouched:
        return stored
    unknown = {"method": "shuffled", "count": None}
    return stored | {"cuts": {key: cut | unknown for key, cut in data.origin.cuts.items()}}


def _fill_in(values: dict[str, Any], is_whole: bool = True) -> None:
    """Write out what the keys that are absent, and `auto`, meant."""
    for key, change in list(_places(values)):
        section, _, name = key.rpartition(".")
        if is_whole and not change.where:
            values.setdefault(section, {})
        node = value_at(values, section)
        if isinstance(node, dict) and (change.where or is_whole) and node.get(name) is None:
            node[name] = change.earlier
    if value_at(values, "trainer.sampling") == "auto":
        values["trainer"]["sampling"] = "weighted_if_any"


def _known_mode(values: dict[str, Any]) -> str | None:
    return known_mode(values["checkpoint"].get("monitor", "val/loss"))


def _guessed_mode(run: Path) -> str | None:
    return value_at(_meta(run), "monitor.mode")


def _meta(run: Path) -> dict[str, Any]:
    for manifest in sorted(run.glob("checkpoints/step-*/manifest.json"), reverse=True):
        with contextlib.suppress(OSError, ValueError):  # a damaged checkpoint
            return value_at(json.loads(manifest.read_bytes()), "meta.run", {})
    return {}


def _places(node: dict[str, Any], key: str = "") -> Iterator[tuple[str, Change]]:
    """Each change with the key that it has in this config, in nested nodes too."""
    words = [key, node.get("_target_"), node.get("task")] if key else []
    prefix = f"{key}." if key else ""
    for change in _CHANGED:
        if re.fullmatch(change.where, " ".join(str(word) for word in words if word)):
            yield prefix + change.key, change
    for name, child in node.items():
        if isinstance(child, dict) and name != "interpolations":
            yield from _places(child, f"{prefix}{name}")
