"""Parameter groups, schedules, and the optimizers that torch lacks."""

from isotrain.optim.adapter import Schedule, prepare_schedule
from isotrain.optim.groups import param_groups

__all__ = ["Schedule", "param_groups", "prepare_schedule"]
