"""A run's checkpoints: saving and pruning, finding a whole one, loading and exporting it."""

from isotrain.checkpoint.folder import (
    Checkpoints,
    find_checkpoint,
    holding,
    read_meta,
    select_checkpoint,
)
from isotrain.checkpoint.weights import export, find_weights, has_average, load, load_weights
from isotrain.zero.store import State

__all__ = [
    "Checkpoints",
    "State",
    "export",
    "find_checkpoint",
    "find_weights",
    "has_average",
    "holding",
    "load",
    "load_weights",
    "read_meta",
    "select_checkpoint",
]
