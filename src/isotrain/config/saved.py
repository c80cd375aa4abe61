"""Overrides on the config that a run has stored, where Hydra can no longer apply them."""

from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf

from isotrain.config import Config, flatten, load_config
from isotrain.config.compose import compose_with_hydra, explained, with_absolute_paths
from isotrain.config.overrides import quote_paths
from isotrain.config.schema import GROUPS
from isotrain.errors import UserError, suggest


def apply_overrides(
    saved: Config, overrides: Sequence[str], config_dir: str | None = None
) -> Config:
    """A saved config with overrides applied; `sharding=ddp` swaps that whole group."""
    parsed = OverridesParser.create().parse_overrides(
        [quote_paths(override) for override in overrides]
    )
    values = saved.plain()
    swaps = [o for o in parsed if o.key_or_group in GROUPS]
    for swap in swaps:
        group = swap.key_or_group
        if group == "experiment":
            raise UserError("A saved run cannot take another recipe; start anew with init_from=.")
        with explained(overrides):
            fresh = compose_with_hydra([str(swap.input_line)], config_dir)
            values[group] = OmegaConf.to_container(fresh[group], resolve=True)
        values["choices"][group] = swap.value()
    for override in parsed:
        if override not in swaps:
            _assign(values, override)
    return load_config(with_absolute_paths(values))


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
