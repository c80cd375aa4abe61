"""One initialisation for every layout: `init_weights` on the CPU, seeded by the module's name."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from isotrain.training.seeds import reseed
from isotrain.zero.torch_internals import buffer_slots

Init = Callable[[str, nn.Module], None]


class CannotStartEmpty(Exception):
    """The model depends on values that its constructor computed."""


def has_init_weights(model: Any) -> bool:
    """For a model or its class. Other libraries' methods of that name need no argument."""
    method = getattr(model, "init_weights", None)
    is_hook = callable(method) and not isinstance(method, nn.Module)
    arguments = inspect.signature(method).parameters.values() if is_hook and method else ()
    needed = [a for a in arguments if a.default is a.empty or a.name == "module"]
    return len([a for a in needed if a.name not in ("self", "args", "kwargs")]) == 1


@contextlib.contextmanager
def empty_parameters() -> Iterator[None]:
    """Put new parameters on the meta device. Buffers stay real, and tied parameters stay tied."""
    moved: dict[nn.Parameter, nn.Parameter] = torch.utils.weak.WeakTensorKeyDictionary()  # type: ignore[assignment]

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if not parameter.is_meta and parameter not in moved:
            moved[parameter] = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        return moved.get(parameter, parameter)

    with register_module_parameter_registration_hook(to_meta):
        yield


def faithfully_empty(construct: Callable[[], nn.Module]) -> nn.Module:
    """An empty model that is otherwise what a whole one would be.

    Empty parameters draw no random numbers, which shifts every later draw of the constructor.
    """
    before = torch.get_rng_state()
    with empty_parameters():
        model = construct()
        if not torch.equal(before, torch.get_rng_state()):
            again = dict(_other_tensors(construct()))
            for name, value in _other_tensors(model):
                if not value.is_meta and not torch.equal(value, again.get(name, value)):
                    raise CannotStartEmpty(f"its constructor draws {name} at random")
    return model


def _other_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for path, module in model.named_modules():
        for name, value in (vars(module) | buffer_slots(module)).items():
            if isinstance(value, torch.Tensor):
                yield f"{path}.{name}".lstrip("."), value


def initialiser(model: Any, seed: int) -> Init:
    """A function that fills one module. On an empty model it proves that nothing was left out."""
    names: dict[nn.Parameter, list[str]] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            if parameter.is_meta:
                names.setdefault(parameter, []).append(name)
    for name, value in _other_tensors(model):
        if value.is_meta:
            raise CannotStartEmpty(f"{name} is computed from a parameter")
    # A tied parameter may be filled by any of its owners.
    first, last = ({tied[end] for tied in names.values()} for end in (0, -1))

    @torch.no_grad()
    def init(path: str, module: nn.Module) -> None:
        own = dict(module.named_parameters(path, recurse=False))
        for name in first.intersection(own):
            if not own[name].is_floating_point():
                raise CannotStartEmpty(f"{name} is not a floating-point parameter")
            own[name].fill_(torch.nan)
        reseed("init", seed, path)
        model.init_weights(module)
        for name in sorted(last.intersection(own)):
            if own[name].isnan().any():
                raise CannotStartEmpty(f"init_weights does not fill {name}")

    return init
