"""What a run is called in wandb. A key that the user set wins, then wandb's variable, then ours."""

import os
import re
import secrets
from collections.abc import Sequence

from isotrain.config import Config
from isotrain.config.secrets import masked_text

_LONGEST = 80
_VARIABLES = {"entity": "WANDB_ENTITY", "name": "WANDB_NAME", "group": "WANDB_RUN_GROUP"}


def new_id() -> str:
    return secrets.token_hex(6)


def read_variables(config: Config) -> None:
    """Into the config, so that a resume in another shell reports to the same place."""
    logger = config.logger
    if logger.backend == "wandb":
        for key, variable in _VARIABLES.items():
            setattr(logger, key, getattr(logger, key) or os.environ.get(variable) or None)
        logger.tags = logger.tags or list(filter(None, os.environ.get("WANDB_TAGS", "").split(",")))


def name_after(config: Config, overrides: Sequence[str], group: str | None = None) -> None:
    """For a run whose folder was chosen for it. With a `group`, it is one of several."""
    read_variables(config)
    logger = config.logger
    logger.group = logger.group or group
    if logger.backend == "wandb":
        logger.name = logger.name or readable(overrides)
    if group and os.environ.get("WANDB_RUN_ID"):  # or all would write into that one
        logger.id = logger.id or new_id()


def readable(overrides: Sequence[str]) -> str | None:
    """Such as "optimizer=muon lr=0.02", for optimizer=muon optimizer.lr=0.02."""
    words = []
    for key, _, value in (masked_text(one).lstrip("+").partition("=") for one in overrides):
        if value and not re.match(r"(logger|hydra|cluster|run_dir)\b", key):
            shown = value.strip("'\"").rstrip("/").rpartition("/")[2]
            words.append(f"{key.rpartition('.')[2]}={shown}")
    name = " ".join(words)
    # A sweep puts the keys that tell its runs apart last.
    return (name if len(name) <= _LONGEST else f"...{name[3 - _LONGEST :]}") or None
