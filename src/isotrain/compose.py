"""From overrides to a `Config`, with Hydra's errors put plainly. Imports no torch."""

import contextlib
import functools
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from isotrain.config import GROUPS, LENGTHS, Config, flatten, load_config
from isotrain.errors import UserError, suggest
from isotrain.schema import parse

_PACKAGE = Path(__file__).resolve().parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"
_PATH_KEY = re.compile(r".*(path|dir)|init_from|model\.name|data\.tokenizer")
# The others may only look like paths, as drop_path does.
_TEXT_KEY = re.compile(r".*\b(val_path|path|run_dir|dir|init_from|name|tokenizer)")


def quote(text: str) -> str:
    """`text` as one string in Hydra's grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def mend(override: str, sweeping: bool = False) -> str:
    """Let a path stand as it was typed. Refuse any other override that Hydra cannot parse."""
    key, equals, value = override.partition("=")
    is_path = bool(_PATH_KEY.fullmatch(key.lstrip("+")))
    if is_path and value and value != "null" and value[0] not in "'\"":
        parsed = _parse(override)
        kept: Any = list if _TEXT_KEY.fullmatch(key) else list | dict | int | float
        if parsed and (
            sweeping if parsed.is_sweep_override() else isinstance(parsed.value(), kept)
        ):
            return override
        return f"{key}={','.join(map(quote, value.split(',') if sweeping else [value]))}"
    if _parse(override):
        return override
    if not equals:
        raise UserError(f"'{override}' is not an override. Write it as key=value.")
    if not _parse(fixed := f"{key}={quote(value)}"):
        raise UserError(f"'{key}' is not a valid key in {override}.")
    typed = shlex.quote(fixed) if re.search(r'["$`\\!]', fixed) else f'"{fixed}"'
    raise UserError(f"Hydra cannot parse {override}. If the value is text, quote it: {typed}")


def as_typed(override: str) -> str:
    """An override without the quotes that `mend` would put back."""
    key, _, value = override.partition("=")
    if re.fullmatch(r"'[\w./-]+'", value) and _parse(plain := f"{key}={value[1:-1]}"):
        return plain if mend(plain) == override else override
    return override


def is_sweep(override: str) -> bool:
    parsed = _parse(override)
    return parsed is not None and parsed.is_sweep_override()


def _parse(override: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(override)
    except HydraException:
        return None


def compose(overrides: Sequence[str], config_dir: str | None = None, conf: Path = CONF) -> Config:
    """What `train.py` would run with these overrides."""
    with explained(overrides):
        composed = _compose([mend(override) for override in overrides], config_dir, conf)
    again = functools.partial(_compose, config_dir=config_dir, conf=conf)
    return to_config(composed, composed.hydra.runtime.choices, again)


def _compose(overrides: list[str], config_dir: str | None, conf: Path = CONF) -> DictConfig:
    if config_dir is not None:
        if not os.path.isdir(config_dir):
            raise UserError(f"--config-dir {config_dir} is not a folder.")
        search = quote(f"file://{os.path.abspath(config_dir)}")
        overrides = [*overrides, f"hydra.searchpath=[{search}]"]
    with hydra.initialize_config_dir(str(conf), version_base="1.3"):
        return hydra.compose("train", overrides, return_hydra_config=True)


def to_config(composed: DictConfig, choices: Any, again: Callable | None = None) -> Config:
    """Resolve what Hydra composed, once; from here on there are only plain values."""
    keys = [str(key) for key in composed if key != "hydra"]
    whole: Any = OmegaConf.masked_copy(composed, keys)
    with explained([]):
        if "candidates" in whole.get("optimizer", ()):
            _add_options(whole.optimizer, again or functools.partial(hydra.compose, "train"))
        values: Any = OmegaConf.to_container(whole, resolve=True, throw_on_missing=True)
    if "${trainer.max_steps}" in str(whole) and OmegaConf.select(whole, "trainer.epochs"):
        raise UserError(
            "${trainer.max_steps} is not the run's length when trainer.epochs is set. Use "
            f"trainer.max_steps alone; a scheduler is given the true length as {'/'.join(LENGTHS)}."
        )
    return load_config(_anchored({**values, "choices": {g: choices.get(g) for g in GROUPS}}))


def _add_options(auto: DictConfig, again: Callable[[list[str]], DictConfig]) -> None:
    """Compose the candidates of `optimizer=auto` now, while the search path is known."""
    given: Any = OmegaConf.to_container(auto)
    options = parse(given.pop("candidates"), list[str], "optimizer.candidates")
    if given or not options or "auto" in options:
        raise UserError("optimizer=auto takes only candidates: a list of other optimizer options.")
    with open_dict(auto):
        auto.options = {name: again([f"optimizer={quote(name)}"]).optimizer for name in options}


def _anchored(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Make paths absolute, so that a run resumes from any working directory."""
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict):
            _anchored(value, f"{key}.")
        elif isinstance(value, str) and value and _PATH_KEY.fullmatch(key):
            path = os.path.abspath(os.path.expanduser(value))
            # The others may be URLs, or names on a hub.
            ours = str(values.get("_target_")).startswith("isotrain.data.") and "path" in name
            certain = ours or key in ("run_dir", "init_from")
            values[name] = path if certain or os.path.exists(path) else value
    return values


def amend(saved: Config, overrides: Sequence[str], config_dir: str | None = None) -> Config:
    """A saved config with overrides applied; `sharding=ddp` swaps that whole group."""
    parsed = OverridesParser.create().parse_overrides([mend(override) for override in overrides])
    values = saved.plain()
    swaps = [o for o in parsed if o.key_or_group in GROUPS]
    for swap in swaps:
        group = swap.key_or_group
        if group == "experiment":
            raise UserError("A saved run cannot take another recipe; start anew with init_from=.")
        with explained(overrides):
            fresh = _compose([str(swap.input_line)], config_dir)
            values[group] = OmegaConf.to_container(fresh[group], resolve=True)
        values["choices"][group] = swap.value()
    for override in parsed:
        if override not in swaps:
            _assign(values, override)
    return load_config(_anchored(values))


def _assign(values: dict[str, Any], override: Override) -> None:
    key, known = override.key_or_group, flatten(values)
    if override.is_sweep_override() or override.is_delete():
        raise UserError(f"{override.input_line}: a saved run takes single key=value overrides.")
    if key not in known and not (override.is_add() or override.is_force_add()):
        raise UserError(f"Unknown key '{key}'. {suggest(key, known)}")
    *parents, name = key.split(".")
    for parent in parents:
        values = values.setdefault(parent, {})
    values[name] = override.value()
    if key == "trainer.max_steps":
        values["epochs"] = None  # it would replace the length that was just asked for


@contextlib.contextmanager
def explained(overrides: Sequence[str]) -> Iterator[None]:
    """Turn Hydra's and OmegaConf's errors into a line that names the nearest valid spelling."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(_explain(error, overrides)) from error


def _explain(error: Exception, overrides: Sequence[str]) -> str:
    text = str(error)
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).partition("/")
        hint = suggest(option, error.options)
        listed = f"\nThe options are {', '.join(error.options)}." if hint.startswith("Did") else ""
        return f"There is no {group} option '{option}'. {hint}{listed}"
    if found := re.match(r"Could not override '(.+?)'", text):
        key = found[1]
        hint = suggest(key, _known_keys(overrides))
        hint = f" {hint}" if hint.startswith("Did") else ""
        return f"Unknown key '{key}'.{hint} (A constructor's other arguments take +{key}=...)"
    if found := re.match(r"Ambiguous value for argument '(.+)'", text):
        return f"{found[1]} has several values. Add -m to run each, or quote a value with commas."
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {text.splitlines()[0]}"
    return " ".join(line.strip() for line in text.split("\n\n")[0].splitlines()[:4])


def _known_keys(overrides: Sequence[str]) -> list[str]:
    """The keys under the options that were chosen, or under the defaults if those fail too."""
    options = [o for o in overrides if o.partition("=")[0] in GROUPS and "," not in o]
    try:
        composed = _compose(options, None)
    except HydraException:
        composed = _compose([], None)
    values: Any = OmegaConf.to_container(composed)
    del values["hydra"]
    return [*flatten(values), *GROUPS]
