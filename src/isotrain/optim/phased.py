"""An optimizer and a scheduler for each of trainer.phases, behind the face of one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer

from isotrain.optim.groups import scale_rates
from isotrain.zero import is_elementwise


class Phased(Optimizer):
    """Each group lists its `phases`. A parameter in two of them has a state in each.

    `step` steps the `active` phase, or else all.
    """

    def __init__(
        self, params: Any, factories: Mapping[str, functools.partial], lr_factor: float = 1.0
    ) -> None:
        super().__init__(params, {})
        self.active: str | None = None
        self.optimizers: dict[str, Optimizer] = {}
        for name, factory in factories.items():
            if groups := [dict(group) for group in self.param_groups if name in group["phases"]]:
                self.optimizers[name] = factory(scale_rates(groups, factory, lr_factor))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        for name in [self.active] if self.active else self.optimizers:
            self.optimizers[name].step()


class ElementwisePhased(Phased):
    elementwise = True  # so ZeRO may cut through tensors


def phased(factories: Mapping[str, functools.partial], lr_factor: float) -> functools.partial:
    cuts = all(is_elementwise(factory.func) for factory in factories.values())
    kind = ElementwisePhased if cuts else Phased
    return functools.partial(kind, factories=factories, lr_factor=lr_factor)


class PhasedScheduler:
    """Every phase's schedule advances once in each update, however often the phase repeats."""

    def __init__(self, schedulers: list[Any]) -> None:
        self.schedulers = schedulers

    def step(self) -> None:
        for scheduler in self.schedulers:
            scheduler.step()
