"""Overrides on the config that a run has stored, where Hydra can no longer apply them."""

from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf

from isotrain.config import Config, flatten, load_config
from isotrain.config.compose import (
    composing,
    interpolations_in,
    resolved,
    set_output_dir,
    with_absolute_paths,
)
from isotrain.config.interpolations import (
    check_user_keys,
    dependants,
    hide_environment,
    overlap,
    relocate,
)
from isotrain.config.overrides import quote_paths
from isotrain.config.request import keep_typed_length, set_value
from isotrain.config.schema import BUILT_IN, GROUPS, RECIPES
from isotrain.errors import UserError, suggest


def apply_overrides(
    saved: Config, overrides: Sequence[str], config_dir: str | None = None, anew: bool = False
) -> Config:
    """A saved config with overrides applied; `sharding=ddp` swaps that whole group.

    New interpolations resolve against the run's own values. Stored ones keep their values, unless
    they refer to a key of the user's that is overridden, or with `anew` to any key that is.
    """
    parsed = OverridesParser.create().parse_overrides(list(map(quote_paths, overrides)))
    values = saved.plain()
    templates = values.pop("interpolations", {})
    swaps = [o for o in parsed if o.key_or_group in (*GROUPS, *saved.choices)]
    fresh: dict[str, Any] = {}
    for override in [*swaps, *(o for o in parsed if o not in swaps)]:
        key = override.key_or_group
        if override in swaps:
            value = values[key] = _option(override, config_dir)
            values["choices"][key] = override.value()
        else:
            value = _assign(values, override)
        templates, fresh = (
            {name: t for name, t in held.items() if not overlap(name, key)}
            for held in (templates, fresh)
        )
        fresh |= interpolations_in({key: value})
    templates |= fresh
    added = {k: v for k, v in values.items() if k not in saved.plain()}
    check_user_keys(added, templates)

    keys = [override.key_or_group for override in parsed]
    changed = {key for key in keys if anew or key.split(".")[0] not in BUILT_IN} - {"run_dir"}
    stale = fresh | dependants(changed, templates)
    if "run_dir" not in fresh:  # a run stays where it is, whatever its folder was named after
        stale.pop("run_dir", None)
    if stale:
        with composing([], config_dir):
            set_output_dir(str(saved.run_dir))
            for key, template in stale.items():
                set_value(values, key, template)
            whole = OmegaConf.create(values)
            for key, template in stale.items():
                set_value(values, key, resolved(whole, key, template))
    keep_typed_length(values, overrides)
    values = hide_environment(with_absolute_paths(values) | {"interpolations": templates})
    return relocate(load_config(values | {"run_dir": saved.run_dir}), values["run_dir"])


def _option(swap: Override, config_dir: str | None) -> Any:
    """The values of a group's option, as they are written."""
    group = swap.key_or_group
    if group in RECIPES:
        raise UserError(
            f"A saved run cannot take {swap.input_line}. Set that file's keys one by one, or "
            "start anew with init_from=."
        )
    line = str(swap.input_line).lstrip("+")
    if group not in GROUPS:
        with composing([], config_dir) as defaults:
            line = line if group in defaults.hydra.runtime.choices else f"+{line}"
    with composing([line], config_dir) as composed:
        return OmegaConf.to_container(composed[group])


def _assign(values: dict[str, Any], override: Override) -> Any:
    key, known = override.key_or_group, flatten(values)
    if override.is_sweep_override() or override.is_delete():
        raise UserError(f"{override.input_line}: a saved run takes single key=value overrides.")
    if key not in known and not (override.is_add() or override.is_force_add()):
        raise UserError(f"Unknown key '{key}'. {suggest(key, known)}")
    set_value(values, key, override.value())
    return override.value()
