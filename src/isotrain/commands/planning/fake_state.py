"""A training state on fake weights, with which the planner runs the trainer's own update."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.commands.planning.meter import Meter
from isotrain.config import Config
from isotrain.launch.ranks import Ranks
from isotrain.sharding.base import Sharding, weight_dtype
from isotrain.training.buffers import Buffers
from isotrain.training.contract import hook
from isotrain.training.state import TrainState
from isotrain.training.sums import SAMPLES, Sums, Tally, Totals
from isotrain.zero.torch_internals import buffer_slots, parameter_slots


@contextlib.contextmanager
def on_fake_weights(
    config: Config, model: Any, meter: Meter, after_forward: Callable[[], None] = lambda: None
) -> Iterator[TrainState]:
    """Give the model fake parameters for a while. Its passes run under `meter`."""
    before = [
        (m, dict(vars(m)), dict(parameter_slots(m)), dict(buffer_slots(m))) for m in model.modules()
    ]
    fakes = {}
    # These read values, which fake tensors lack.
    trainer = dataclasses.replace(config.trainer, watch_every=None, detect_anomaly=False)
    trainer.phases = [dataclasses.replace(phase, repeat=1) for phase in trainer.phases]
    config = dataclasses.replace(config, trainer=trainer)
    for p in model.parameters():
        dtype = (p.dtype == torch.float32 and weight_dtype(config)) or p.dtype
        fakes[p] = nn.Parameter(meter.fake(p.shape, dtype), p.requires_grad)
    for module, _, parameters, buffers in before:
        parameter_slots(module).update({name: fakes.get(p) for name, p in parameters.items()})
        for name, b in buffers.items():
            if b is not None and b.is_meta:
                buffer_slots(module)[name] = meter.fake(b.shape, b.dtype)
    sharded = _Metered(model, meter, after_forward)
    sharded.exact = config.exact
    schedule = torch.optim.lr_scheduler.ConstantLR(sharded.optimizer)
    state = TrainState(config, Ranks.alone(), sharded, schedule)
    # Fake buffers, generated tokens and losses have no values to compare, count or fetch.
    state.passes.tally = _WithoutValues(state.ranks, config.exact)
    if hook(model, "after_update"):
        model.after_update = lambda step, outputs: None
    state.buffers = Buffers(nn.Module(), state.ranks)
    try:
        yield state
    finally:
        state.passes.checking.remove()
        for module, attributes, parameters, buffers in before:
            module.__dict__ = attributes
            for slots, held in ((parameter_slots, parameters), (buffer_slots, buffers)):
                slots(module).clear()
                slots(module).update(held)


class _WithoutValues(Tally):
    def counts(self, model: Any, micro_batches: list[Any]) -> dict[str, float]:
        return {SAMPLES: 1}

    def fetch(self, sums: Sums, norm: Tensor) -> tuple[Totals, float]:
        return {name: 0.0 for name, _ in sums}, 0.0


class _Announcing(nn.Module):
    def __init__(self, model: nn.Module, after_forward: Callable[[], None]) -> None:
        super().__init__()
        self.model, self.after_forward = model, after_forward

    def forward(self, *arguments: Any) -> Any:
        outputs = self.model(*arguments)
        self.after_forward()
        return outputs


class _Metered(Sharding):
    """A strategy that owns and steps nothing: the estimate adds what each real one holds."""

    def __init__(self, model: nn.Module, meter: Meter, after_forward: Callable[[], None]) -> None:
        self.model, self.shards, self._meter = model, [], meter
        self.forward = _Announcing(model, after_forward)
        self.optimizer = self.inner = torch.optim.SGD([torch.zeros(())])

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager:
        return self._meter

    def clip(self, max_norm: float, loss_scale: float) -> Tensor:
        return torch.zeros(())

    def refresh(self) -> None:
        """It has no shards."""
