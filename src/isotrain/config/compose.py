"""From overrides to a `Config`, with Hydra's errors put plainly. Imports no torch."""

import contextlib
import os
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException

from isotrain.config import Config, flatten, load_config
from isotrain.config.interpolations import (
    NO_PACKAGE_LINE,
    check_user_keys,
    fresh_run_dir,
    hide_environment,
    offer_arithmetic,
    referenced,
    uses_run_dir,
)
from isotrain.config.overrides import PATH_KEY, quote, quote_paths
from isotrain.config.parsing import parse
from isotrain.config.request import keep_typed_length
from isotrain.config.schema import GROUPS, LENGTHS
from isotrain.errors import UserError, suggest
from isotrain.paths import CONF, conf_folders

_OPTIONAL = ("model", "data")  # in train.yaml's defaults, so Hydra lets a missing file pass
_HYDRA_IN_USE = threading.RLock()

# Hydra 1.4 and its OmegaConf deprecate the only forms that also work with Hydra 1.3.
warnings.filterwarnings("ignore", "The version_base parameter is deprecated|register_new_resolver")


class _SearchPath(SearchPathPlugin):
    """Hydra's own ways to add a folder put it last, where a user's file would lose to ours."""

    folders: Sequence[Path] = ()

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        mains = {Path(entry.path) for entry in search_path.get_path() if entry.provider == "main"}
        for folder in self.folders:
            if mains & set(self.folders):
                search_path.prepend("isotrain", f"file://{folder}", anchor="main")
            else:  # a --config-path, or a script's own folder, stays first
                search_path.append("isotrain", f"file://{folder}")


@contextlib.contextmanager
def searching(folders: Sequence[Path]) -> Iterator[None]:
    """A Hydra that starts in here looks for options in these folders, in this order."""
    offer_arithmetic()
    Plugins.instance().register(_SearchPath)
    before, _SearchPath.folders = _SearchPath.folders, folders
    try:
        yield
    finally:
        _SearchPath.folders = before


def compose(
    overrides: Sequence[str], config_dir: str | None = None, conf: Path | None = None
) -> Config:
    """What `train.py` would run with these overrides. `conf` replaces all other folders."""
    with composing(overrides, config_dir, conf) as composed:
        return to_config(composed, composed.hydra.runtime.choices)


@contextlib.contextmanager
def composing(
    overrides: Sequence[str], config_dir: str | None = None, conf: Path | None = None
) -> Iterator[DictConfig]:
    """The config as Hydra composes it, unresolved. In here, `${hydra:...}` refers to it."""
    with own_hydra(*([conf] if conf else conf_folders(config_dir))):
        with explained(overrides):
            composed = _compose([quote_paths(override) for override in overrides])
        HydraConfig.instance().set_config(composed)
        yield composed


@contextlib.contextmanager
def own_hydra(*folders: Path) -> Iterator[None]:
    """Hydra on these folders. Its state is global, so a caller's own is put aside meanwhile."""
    with _HYDRA_IN_USE:
        states = (GlobalHydra, HydraConfig, JobRuntime, VersionBase)
        callers = {kind: Singleton._instances.pop(kind, None) for kind in states}
        resolvers = dict(BaseContainer._resolvers)
        try:
            with searching(folders):
                hydra.initialize_config_dir(str(folders[0]), "train", version_base="1.3")
                yield
        finally:
            BaseContainer._resolvers.update(resolvers)
            for kind, instance in callers.items():
                Singleton._instances.pop(kind, None)
                if instance is not None:
                    Singleton._instances[kind] = instance


def _compose(overrides: list[str]) -> DictConfig:
    return hydra.compose("train", overrides, return_hydra_config=True)


def to_config(composed: DictConfig, choices: Any) -> Config:
    """Resolve what Hydra composed, once; from here on there are only plain values."""
    keys = [str(key) for key in composed if key != "hydra"]
    for group in _OPTIONAL:
        if (option := choices.get(group)) and "_target_" not in (composed.get(group) or ()):
            options = GlobalHydra.instance().config_loader().get_group_options(group)
            if option not in options:
                raise UserError(_no_option(group, option, options))
    whole: Any = OmegaConf.masked_copy(composed, keys)
    written: Any = OmegaConf.to_container(whole)
    interpolations = interpolations_in(written)
    hydras: Any = OmegaConf.to_container(HydraConfig.get()) if HydraConfig.initialized() else {}
    folders = {name: hydras.get(name) for name in ("run", "sweep", "launcher")}
    check_user_keys(written, interpolations | interpolations_in({"hydra": folders}))
    with explained([]):
        _choose_run_dir(whole, interpolations)
        if "candidates" in whole.get("optimizer", ()):
            _add_options(whole.optimizer)
        for key, template in interpolations.items():
            resolved(whole, key, template)  # one by one, so that an error can name the key
        values: Any = OmegaConf.to_container(whole, resolve=True, throw_on_missing=True)
    keep_typed_length(values, hydras.get("overrides", {}).get("task", []))
    replaced_by = [key for key in ("epochs", "max_tokens") if values.get("trainer", {}).get(key)]
    if "trainer.max_steps" in referenced(interpolations) and replaced_by:
        raise UserError(
            f"${{trainer.max_steps}} is not the run's length with trainer.{replaced_by[0]}. Use "
            f"trainer.max_steps alone; a scheduler is given the true length as {'/'.join(LENGTHS)}."
        )
    groups = [*GROUPS, *(group for group in choices if group in values)]
    values |= {"choices": {g: choices.get(g) for g in groups}, "interpolations": interpolations}
    return load_config(hide_environment(with_absolute_paths(values)))


def interpolations_in(written: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flatten(written).items() if "${" in str(value)}


def resolved(whole: DictConfig, key: str, template: Any) -> Any:
    try:
        value = OmegaConf.select(whole, key, throw_on_missing=True)
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        if found := re.search("Interpolation key '(.+)' not found", reason):
            written: Any = OmegaConf.to_container(whole)
            hint = suggest(found[1], flatten(written))
            hint = hint if hint.startswith("Did") else f"Add it with +{found[1]}=..."
            reason = f"there is no key '{found[1]}'. {hint}"
        raise UserError(f"{key}={template}: {reason}") from None


def set_output_dir(folder: str) -> None:
    """What `${hydra:runtime.output_dir}` gives from now on."""
    runtime: Any = HydraConfig.get().runtime
    with read_write(runtime):
        runtime.output_dir = folder


def hydra_run_dir() -> str | None:
    """The folder that `hydra.run.dir` names, unless that is where the command was started."""
    settings = HydraConfig.get()
    folder = os.path.abspath(os.path.join(settings.runtime.cwd, settings.run.dir))
    return None if folder == settings.runtime.cwd else folder


def _choose_run_dir(whole: Any, interpolations: dict[str, Any]) -> None:
    """Make `${run_dir}` and Hydra's `output_dir` one folder, before anything reads either.

    `run_dir` stays null if nothing needs it yet.
    """
    if not HydraConfig.initialized():
        return
    settings, is_used = HydraConfig.get(), uses_run_dir(interpolations)
    if settings.mode != RunMode.MULTIRUN or OmegaConf.is_missing(settings.runtime, "output_dir"):
        named = hydra_run_dir()
        set_output_dir(named if named and is_used else fresh_run_dir())
    given = parse(
        resolved(whole, "run_dir", interpolations.get("run_dir", "???")), str | None, "run_dir"
    )
    if given or (is_used and "run_dir" in whole):
        whole.run_dir = os.path.abspath(os.path.expanduser(given or settings.runtime.output_dir))
        set_output_dir(whole.run_dir)


def _add_options(auto: DictConfig) -> None:
    """Compose the candidates of `optimizer=auto` now, while the search path is known."""
    given: Any = OmegaConf.to_container(auto)
    options = parse(given.pop("candidates"), list[str], "optimizer.candidates")
    if given or not options or "auto" in options:
        raise UserError("optimizer=auto takes only candidates: a list of other optimizer options.")
    with open_dict(auto):
        auto.options = {name: _compose([f"optimizer={quote(name)}"]).optimizer for name in options}


def with_absolute_paths(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Make paths absolute, so that a run resumes from any working directory."""
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key == "interpolations":
            continue
        if isinstance(value, dict):
            with_absolute_paths(value, f"{key}.")
        elif PATH_KEY.fullmatch(key):
            # The others may be URLs, or names on a hub.
            ours = re.match(r"isotrain\.data\.(?!hf\.)", str(values.get("_target_")))
            certain = bool(ours and "path" in str(name)) or key in ("run_dir", "init_from")
            if certain and isinstance(value, list):
                values[name] = [_absolute(str(item), certain) for item in value]
            elif isinstance(value, str) and value:
                values[name] = _absolute(value, certain)
    return values


def _absolute(text: str, certain: bool) -> str:
    path = os.path.abspath(os.path.expanduser(text))
    return path if certain or os.path.exists(path) else text


@contextlib.contextmanager
def explained(overrides: Sequence[str]) -> Iterator[None]:
    """Turn Hydra's and OmegaConf's errors into a line that names the nearest valid spelling."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(_explain(error, overrides)) from error
    except RecursionError:
        raise UserError("A config file is nested too deeply, or includes itself.") from None
    except ValueError as error:
        if not str(error).startswith("Config group override"):
            raise
        raise UserError(
            "A group takes the name of an option. To drop one, write ~GROUP."
        ) from error


def _explain(error: Exception, overrides: Sequence[str]) -> str:
    text = str(error)
    if re.search(r"(Could not (override|find)|Group Default for) '[\w/]+@experiment\.", text):
        return NO_PACKAGE_LINE
    if getattr(error, "missing_cfg_file", None) == "hydra/sweeper/optuna":
        return (
            "Hydra's Optuna plugin needs optuna<3, and cannot be installed beside isotrain. "
            "sweep.py searches with Optuna: python sweep.py 'optimizer.lr=interval(1e-4,1e-2)'"
        )
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return _no_option(group, option, error.options)
    if found := re.match(r"Could not override '(.+?)'", text):
        key = found[1]
        for group, _, option in (override.partition("=") for override in overrides):
            folders = _SearchPath.folders if group in _OPTIONAL else ()
            options = sorted({file.stem for f in folders for file in (f / group).glob("*.yaml")})
            misspelt = option not in options and suggest(option, options, only_near=True)
            if misspelt and key.startswith(f"{group}."):
                return _no_option(group, option, options)
        hint = suggest(key, _known_keys(overrides))
        hint = f" {hint}" if hint.startswith("Did") else ""
        return f"Unknown key '{key}'.{hint} (A key that the YAML lacks takes +{key}=...)"
    if found := re.match(r"Ambiguous value for argument '(.+)'", text):
        return f"{found[1]} has several values. Add -m to run each, or quote a value with commas."
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: " * bool(error.full_key) + text.splitlines()[0]
    return " ".join(line.strip() for line in text.split("\n\n")[0].splitlines()[:4])


def _no_option(group: str, option: str, options: Sequence[str]) -> str:
    hint = suggest(option, options) if options else f"Add one to conf/{group}/."
    listed = f"\nThe options are {', '.join(options)}." if hint.startswith("Did") else ""
    return f"There is no {group} option '{option}'. {hint}{listed}"


def _known_keys(overrides: Sequence[str]) -> list[str]:
    """The keys under the options that were chosen, or under the defaults if those fail too."""
    options = [o for o in overrides if o.partition("=")[0] in GROUPS and "," not in o]
    with own_hydra(*(_SearchPath.folders or [CONF])):
        try:
            composed = _compose(options)
        except HydraException:
            composed = _compose([])
    values: Any = OmegaConf.to_container(composed)
    del values["hydra"]
    return [*flatten(values), *GROUPS]
