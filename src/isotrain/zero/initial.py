"""First weights: fill a model from the meta device one module at a time, and share it out."""

import inspect
import math
import zlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from .chunk import Chunk, in_memory_order, set_data, with_strides
from .errors import ZeroError
from .peers import Peers
from .torch_internals import parameter_slots

Init = Callable[[str, nn.Module], None]


def initial_values(model: nn.Module, init: Init) -> Iterator[tuple[str, Tensor]]:
    """Each meta parameter's name and CPU value, as if `init` ran over the modules of a whole model.

    Only the parameters of the module being filled are real, and tied ones until their last owner.
    """
    names = {id(p): name for name, p in model.named_parameters() if p.is_meta}
    modules = list(model.named_modules())
    last_owner = {id(p): module for _, module in modules for p in module.parameters(recurse=False)}
    real: dict[int, nn.Parameter] = {}
    for path, module in modules:
        own = {
            key: p for key, p in parameter_slots(module).items() if p is not None and id(p) in names
        }
        for key, p in own.items():
            if id(p) not in real:
                real[id(p)] = nn.Parameter(_unfilled(p), p.requires_grad)
            parameter_slots(module)[key] = real[id(p)]
        buffers = [key for key, buffer in module.named_buffers(recurse=False) if buffer.is_meta]
        for key in buffers:
            setattr(module, key, _unfilled(getattr(module, key)))
        try:
            with torch.no_grad():
                init(path, module)
        finally:
            parameter_slots(module).update(own)
        for key in buffers:
            _check_filled(f"{path}.{key}".lstrip("."), getattr(module, key))
        for p in own.values():
            if last_owner[id(p)] is module and id(p) in real:
                yield names[id(p)], _check_filled(names[id(p)], real.pop(id(p)).detach())


def broadcast_initial_weights(
    model: nn.Module,
    chunks: list[Chunk],
    peers: Peers,
    init: Init | None,
    param_dtype: torch.dtype | None,
    taken: set[int],
) -> None:
    """Start every rank from rank 0's parameters and buffers, but for those `taken` by others."""
    params = {name: p for name, p in model.named_parameters() if id(p) not in taken}
    slots = {slot.name: (c, i) for c in chunks for i, slot in enumerate(c.spec.slots)}

    def place(name: str, value: Tensor) -> None:
        parameter = params.pop(name)
        if name in slots:
            chunk, index = slots[name]
            value = with_strides(value.to(peers.device), chunk.spec.slots[index].stride)
            peers.broadcast(in_memory_order(value))
            chunk.load(index, value)
        else:
            cast = param_dtype if param_dtype and value.dtype == torch.float32 else value.dtype
            value = value.to(peers.device, cast)
            _broadcast(value, peers)
            set_data(parameter, value)

    if any(p.is_meta for p in params.values()):
        for name, value in initial_values(model, init or _seeded_init_weights(model)):
            place(name, value)
    for name in list(params):
        place(name, params[name].data)
    for buffer in model.buffers():
        if buffer.layout == torch.strided:
            _broadcast(buffer.data, peers)


def _broadcast(tensor: Tensor, peers: Peers) -> None:
    dense = tensor.contiguous()
    peers.broadcast(in_memory_order(dense))
    if dense is not tensor and not torch.equal(tensor, dense):
        tensor.copy_(dense)


def _seeded_init_weights(model: nn.Module) -> Init:
    fill = getattr(model, "init_weights", None)
    if fill is None or not inspect.signature(fill).parameters:
        raise ZeroError(
            "The model has parameters on the meta device and nothing to fill them. "
            "Pass init=, or give the model an init_weights(module) method."
        )
    seed = torch.initial_seed()

    def init(name: str, module: nn.Module) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            fill(module)

    return init


def _unfilled(meta: Tensor) -> Tensor:
    return torch.full_like(meta, math.nan if meta.is_floating_point() else 0, device="cpu")


def _check_filled(name: str, value: Tensor) -> Tensor:
    if value.is_floating_point() and value.isnan().any():
        raise ZeroError(
            f"The initialisation left {name} unfilled. "
            "It must fill, in place, every parameter of the module that it is given."
        )
    return value
