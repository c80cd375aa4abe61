"""From overrides to a `Config`, with Hydra's errors put plainly. Imports no torch."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from isotrain.config import Config, flatten, load_config
from isotrain.config.overrides import PATH_KEY, quote, quote_paths
from isotrain.config.parsing import parse
from isotrain.config.schema import GROUPS, LENGTHS
from isotrain.errors import UserError, suggest

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def compose(overrides: Sequence[str], config_dir: str | None = None, conf: Path = CONF) -> Config:
    """What `train.py` would run with these overrides."""
    with explained(overrides):
        composed = compose_with_hydra(
            [quote_paths(override) for override in overrides], config_dir, conf
        )
    again = functools.partial(compose_with_hydra, config_dir=config_dir, conf=conf)
    return to_config(composed, composed.hydra.runtime.choices, again)


def compose_with_hydra(
    overrides: list[str], config_dir: str | None, conf: Path = CONF
) -> DictConfig:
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
    return load_config(
        with_absolute_paths({**values, "choices": {g: choices.get(g) for g in GROUPS}})
    )


def _add_options(auto: DictConfig, again: Callable[[list[str]], DictConfig]) -> None:
    """Compose the candidates of `optimizer=auto` now, while the search path is known."""
    given: Any = OmegaConf.to_container(auto)
    options = parse(given.pop("candidates"), list[str], "optimizer.candidates")
    if given or not options or "auto" in options:
        raise UserError("optimizer=auto takes only candidates: a list of other optimizer options.")
    with open_dict(auto):
        auto.options = {name: again([f"optimizer={quote(name)}"]).optimizer for name in options}


def with_absolute_paths(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Make paths absolute, so that a run resumes from any working directory."""
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict):
            with_absolute_paths(value, f"{key}.")
        elif isinstance(value, str) and value and PATH_KEY.fullmatch(key):
            path = os.path.abspath(os.path.expanduser(value))
            # The others may be URLs, or names on a hub.
            ours = str(values.get("_target_")).startswith("isotrain.data.") and "path" in name
            certain = ours or key in ("run_dir", "init_from")
            values[name] = path if certain or os.path.exists(path) else value
    return values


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
        composed = compose_with_hydra(options, None)
    except HydraException:
        composed = compose_with_hydra([], None)
    values: Any = OmegaConf.to_container(composed)
    del values["hydra"]
    return [*flatten(values), *GROUPS]
