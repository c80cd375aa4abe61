"""QLoRA's frozen layers: bitsandbytes' NF4, in a form that every strategy can shard and save.

bitsandbytes' own layer keeps its scales in Python attributes, and quantises when it is moved.
Here the codes and the scales are the bytes of one ordinary, frozen parameter.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.optim.eight_bit import import_bitsandbytes

BLOCK = 64  # weights that share an fp32 scale, which makes 4.5 bits for each


class Nf4Linear(nn.Module):
    def __init__(self, layer: Any, transposed: bool) -> None:
        """Takes the place of `layer`. `packed` is left to be filled with what `pack` gives."""
        super().__init__()
        import_bitsandbytes()
        self.transposed, size = transposed, layer.weight.numel()
        self.shape = tuple(layer.weight.shape)[:: -1 if transposed else 1]  # outputs, inputs
        length = math.ceil(size / 2) + 4 * math.ceil(size / BLOCK)
        self.packed = nn.Parameter(torch.empty(length, dtype=torch.uint8), requires_grad=False)
        self.bias = layer.bias

    def pack(self, weight: Tensor) -> Tensor:
        from bitsandbytes.functional import quantize_4bit

        weight = (weight.T if self.transposed else weight).float().contiguous()
        codes, state = quantize_4bit(weight, blocksize=BLOCK, quant_type="nf4")
        return torch.cat([codes.flatten(), state.absmax.view(torch.uint8)])

    def unpack(self, packed: Tensor) -> Tensor:
        weight = unpack(packed, self.shape)
        return weight.T if self.transposed else weight

    @property
    def weight(self) -> Tensor:
        """For the few networks that read a layer's weight themselves."""
        return self.unpack(self.packed)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        output = _Product.apply(x, self.packed, self.shape)
        return output if self.bias is None else output + self.bias.to(output.dtype)


def unpack(packed: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    cut = math.ceil(math.prod(shape) / 2)
    scales = packed[cut:].clone().view(torch.float32)  # the copy is aligned
    state = QuantState(scales, torch.Size(shape), blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    return dequantize_4bit(packed[:cut, None], state)


class _Product(torch.autograd.Function):
    """Unpacks the weight again for the backward pass, where autograd would have kept it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, shape: tuple[int, ...]) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.shape = shape
        return F.linear(x, unpack(packed, shape, x.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream @ unpack(ctx.saved_tensors[0], ctx.shape, upstream.dtype), None, None


def quantize_layers(network: Any, layers: dict[str, bool]) -> None:
    """Replace these layers, also where an adapter wraps them."""
    for key, transposed in layers.items():
        if hasattr(network.get_submodule(key), "base_layer"):
            key += ".base_layer"
        network.set_submodule(key, Nf4Linear(network.get_submodule(key), transposed))


def dequantize_layers(network: Any) -> None:
    from transformers.pytorch_utils import Conv1D

    for key, layer in list(network.named_modules()):
        if isinstance(layer, Nf4Linear):
            with torch.device("meta"):
                plain = Conv1D(*layer.shape) if layer.transposed else nn.Linear(*layer.shape[::-1])
            plain.weight, plain.bias = nn.Parameter(layer.weight.contiguous(), False), layer.bias
            network.set_submodule(key, plain)
