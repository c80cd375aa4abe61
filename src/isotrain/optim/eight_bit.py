"""bitsandbytes' 8-bit Adam, with 32-bit state for embeddings, whose gradients are too uneven.

bitsandbytes makes such exceptions in a global table of parameter identities, which would not know
ZeRO's shards. These classes decide by each group's `kind`, and import it only when they are built.
"""

import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT

from isotrain.errors import require


def import_bitsandbytes() -> ModuleType:
    """On some CPUs the import would fetch a 4-bit kernel from the hub, or warn that it could not.

    Training never uses that kernel, so the package that fetches it is hidden meanwhile.
    """
    modules: dict[str, Any] = sys.modules
    fetcher, modules["kernels"] = modules.get("kernels"), None
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        return require("bitsandbytes", "8bit")
    finally:
        del modules["kernels"]
        if fetcher is not None:
            modules["kernels"] = fetcher


class AdamW8bit(Optimizer):
    """Tensors of fewer than `min_8bit_size` elements also keep 32-bit state."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        min_8bit_size: int = 4096,
    ) -> None:
        library = import_bitsandbytes().optim
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "kind": "hidden"})
        self._by_bits = {
            bits: library.AdamW(
                [{"params": []}], **defaults, optim_bits=bits, min_8bit_size=min_8bit_size
            )
            for bits in (8, 32)
        }

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            # bitsandbytes would swap these for contiguous copies, and cut them from their chunk.
            strided = {p: p.data for p in group["params"] if not p.is_contiguous()}
            for parameter, view in strided.items():
                parameter.data = view.contiguous()
            self._update(group)
            for parameter, view in strided.items():
                parameter.data = view.copy_(parameter.data)
        return loss

    def _update(self, group: dict[str, Any]) -> None:
        inner = self._by_bits[32 if group["kind"] == "embedding" else 8]
        inner.param_groups, inner.state = [group], self.state
        # Its own `step` waits for the device after each tensor, which only paged state needs.
        # Its kernels run on the default stream, as all of the trainer's do.
        for index, parameter in enumerate(group["params"]):
            if parameter.grad is not None:
                if not self.state[parameter]:
                    inner.init_state(group, parameter, 0, index)
                inner.update_step(group, parameter, 0, index)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch would cast the quantised state to the parameters' type.
        super().load_state_dict({**state_dict, "state": {}})
        parameters = [p for group in self.param_groups for p in group["params"]]
        for index, state in state_dict["state"].items():
            device = parameters[index].device
            self.state[parameters[index]] = {
                key: value.to(device, copy=True) if torch.is_tensor(value) else value
                for key, value in state.items()
            }


class Adam8bit(AdamW8bit):
    """Decay is added to the gradient, as in torch's Adam. bitsandbytes' own would decouple it."""

    def _update(self, group: dict[str, Any]) -> None:
        for parameter in group["params"]:
            if group["weight_decay"] and parameter.grad is not None:
                parameter.grad.add_(parameter, alpha=group["weight_decay"])
        super()._update({**group, "weight_decay": 0.0})
