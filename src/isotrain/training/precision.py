"""Autocast and loss scaling, the same on every strategy and device.

Accelerate's own run fp16 as fp32 on a CPU, and look for an overflow on one rank only.
"""

from dataclasses import dataclass

import torch
from torch import nn

from isotrain.errors import UserError

_DTYPES = {"bf16": torch.bfloat16, "bf16_weights": torch.bfloat16, "fp16": torch.float16}


def autocast(precision: str, device: torch.device, exact: bool = False) -> torch.autocast:
    # Uses of a weight that share a cached cast add their gradients in 16 bits, and whether they
    # share it depends on the layout.
    dtype = _DTYPES.get(precision)
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=not exact)


def widened(values: torch.Tensor) -> torch.Tensor:
    """In fp32, or in fp64 if it is already."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def check_precision(precision: str, device: torch.device, model: nn.Module) -> None:
    """Refuse what torch would emulate, fail on, or would quietly run in fp32."""
    if _DTYPES.get(precision) is not torch.bfloat16:
        return
    for name, module in model.named_modules() if precision == "bf16_weights" else ():
        if getattr(module, "running_mean", None) is not None and module.weight is not None:
            raise UserError(
                f"precision=bf16_weights cannot run {name}: torch's {type(module).__name__} needs "
                "its weights in the dtype of its fp32 statistics. Use precision=bf16."
            )
    old_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    old_mac = device.type == "mps" and not torch.backends.mps.is_macos_or_newer(14, 0)
    if old_gpu or old_mac:
        raise UserError(f"This {device.type} device has no bf16. Use precision=fp16 or fp32.")


@dataclass
class LossScaler:
    """Keeps fp16 gradients in range: halves the scale on an overflow, doubles it after a calm."""

    dynamic: bool
    scale: float
    calm: int = 0  # updates since the scale last changed
    skipped: int = 0

    GROW_AFTER = 2000

    @classmethod
    def for_precision(cls, precision: str) -> "LossScaler":
        return cls(True, 2.0**16) if precision == "fp16" else cls(False, 1.0)

    @property
    def can_recover(self) -> bool:
        """From a gradient that is not finite."""
        return self.dynamic and self.scale > 2.0**-16

    def lower(self, skips: bool) -> None:
        """After an overflow, which `skips` a step unless an earlier one has."""
        self.scale, self.calm, self.skipped = self.scale / 2, 0, self.skipped + skips

    def count_step(self) -> None:
        if self.dynamic:
            self.calm += 1
            if self.calm == self.GROW_AFTER:
                self.scale, self.calm = self.scale * 2, 0

    def metrics(self) -> dict[str, float]:
        return {"loss_scale": self.scale, "skipped_updates": self.skipped} if self.dynamic else {}
