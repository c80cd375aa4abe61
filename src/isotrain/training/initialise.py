"""One initialisation for every layout: `init_weights` on the CPU, seeded by the module's name.

A module is filled by the hook of the nearest model around it. What a constructor froze or loaded
is kept.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from isotrain.training.seeds import generators_restored, reseed
from isotrain.zero.torch_internals import buffer_slots

Init = Callable[[str, nn.Module], None]

_LOADED = "_loaded_parameters"  # on a module, so that its copies have it too
_empty: list[bool] = []  # for each model under construction; a constructor may load another


class CannotStartEmpty(Exception):
    """The model depends on values that its constructor computed."""


def has_init_weights(model: Any) -> bool:
    """Other libraries' methods of that name need no argument."""
    return len(_needed_by_init_weights(model)) == 1


def _needed_by_init_weights(model: Any) -> list[str]:
    method = getattr(model, "init_weights", None)
    is_hook = callable(method) and not isinstance(method, nn.Module)
    arguments = inspect.signature(method).parameters.values() if is_hook and method else ()
    needed = [a.name for a in arguments if a.default is a.empty or a.name == "module"]
    return [name for name in needed if name not in ("args", "kwargs")]


def empty_parameters() -> contextlib.AbstractContextManager:
    """Put new parameters on the meta device. Buffers stay real, and tied parameters stay tied."""
    return constructing(empty=True)


@contextlib.contextmanager
def constructing(empty: bool) -> Iterator[None]:
    """Wraps a model's constructor, and notes which parameters it loads."""
    moved: dict[nn.Parameter, nn.Parameter] = torch.utils.weak.WeakTensorKeyDictionary()  # type: ignore[assignment]
    load = nn.Module.load_state_dict

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if _empty[-1] and not parameter.is_meta and parameter not in moved:
            moved[parameter] = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        return moved.get(parameter, parameter)

    def load_and_note(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = load(module, *args, **kwargs)
        mark_loaded(module, result.missing_keys)
        return result

    with contextlib.ExitStack() as stack:
        if empty:
            stack.enter_context(register_module_parameter_registration_hook(to_meta))
        _empty.append(empty)
        stack.callback(_empty.pop)
        nn.Module.load_state_dict = load_and_note  # type: ignore[assignment]
        stack.callback(setattr, nn.Module, "load_state_dict", load)
        yield


def mark_loaded(model: nn.Module, but: Any = ()) -> None:
    for path, module in model.named_modules():
        own = (name for name, _ in module.named_parameters(recurse=False))
        if names := {name for name in own if f"{path}.{name}".lstrip(".") not in but}:
            vars(module)[_LOADED] = names | vars(module).get(_LOADED, set())


def whole(construct: Callable[[], Any], seed: int) -> Any:
    """A model with its first weights."""
    # One that another's constructor asks for, through `isotrain.load`, is finished when it is back.
    inner = bool(_empty)
    with generators_restored() if inner else contextlib.nullcontext(), constructing(empty=False):
        reseed("model", seed)
        model = construct()
        if not isinstance(model, nn.Module):
            return model
        if not any(map(nn.parameter.is_lazy, model.parameters())):
            _initialise(model, seed)
    if inner:
        mark_loaded(model)
    return model


@torch.no_grad()
def _initialise(model: nn.Module, seed: int) -> None:
    if not (owners := _owners(model)):
        return
    kept, init = _kept(model, owners), initialiser(model, seed)
    copies = [(copy, original) for copy, original in _frozen_copies(model) if copy in kept]
    for name, module in model.named_modules():
        init(name, module)
    for copy, original in copies:
        copy.copy_(original)


def _frozen_copies(model: nn.Module) -> list[tuple[nn.Parameter, nn.Parameter]]:
    """A reference or a momentum teacher that starts equal to a trained part must stay so."""
    trained: dict[Any, list[dict[str, nn.Parameter]]] = {}
    frozen = []
    for module in model.modules():
        named = dict(module.named_parameters())
        flags = {p.requires_grad for p in named.values()}
        shapes = tuple((name, p.shape, p.dtype) for name, p in named.items())
        if flags == {True}:
            trained.setdefault(shapes, []).append(named)
        elif flags == {False}:
            frozen.append((shapes, named))
    pairs: dict[nn.Parameter, nn.Parameter] = {}
    for shapes, named in frozen:
        # Two norm layers are equal without being copies.
        if any(p in pairs for p in named.values()) or not any(map(_varies, named.values())):
            continue
        for original in trained.get(shapes, ()):
            if all(map(torch.equal, named.values(), original.values())):
                pairs |= zip(named.values(), original.values(), strict=True)
                break
    return list(pairs.items())


def _varies(values: torch.Tensor) -> bool:
    first = values.flatten()[:64]
    return bool((first != first[:1]).any())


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
        for name, value in (vars(module) | dict(buffer_slots(module).items())).items():
            if isinstance(value, torch.Tensor):
                yield f"{path}.{name}".lstrip("."), value


def _owners(model: nn.Module) -> dict[str, Any]:
    """For each module's path, the nearest model with the hook. A part must name its argument so."""
    owners: dict[str, Any] = {}
    for path, module in model.named_modules():
        if _needed_by_init_weights(module) == ["module"] or (not path and has_init_weights(module)):
            owners[path] = module
        elif path and (parent := path.rpartition(".")[0]) in owners:
            owners[path] = owners[parent]
    return owners


def _kept(model: nn.Module, owners: dict[str, Any]) -> set[nn.Parameter]:
    """A hook that reads stored weights, and declares so, also fills the frozen ones."""
    return {
        parameter
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if name in vars(module).get(_LOADED, ())
        or not (parameter.requires_grad or getattr(owners.get(path), "init_weights_loads", False))
    }


def initialiser(model: Any, seed: int) -> Init:
    """A function that fills one module. On an empty model it proves that nothing was left out."""
    owners = _owners(model)
    kept = _kept(model, owners)
    names: dict[nn.Parameter, list[str]] = {}
    spared, skipped = set(), set()  # names, since an empty model's parameters are replaced
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            if parameter.is_meta and (parameter in kept or path not in owners):
                why = "its constructor froze or loaded" if parameter in kept else "no hook fills"
                raise CannotStartEmpty(f"{why} {name}")
            if parameter.is_meta:
                names.setdefault(parameter, []).append(name)
            elif parameter in kept:
                spared.add(name)
        inside = list(module.parameters()) if kept else []
        if (inside and kept.issuperset(inside)) or path.rpartition(".")[0] in skipped:
            skipped.add(path)
    for name, value in _other_tensors(model):
        if value.is_meta:
            raise CannotStartEmpty(f"{name} is computed from a parameter")
    # A tied parameter may be filled by any of its owners.
    first, last = ({tied[end] for tied in names.values()} for end in (0, -1))

    @torch.no_grad()
    def init(path: str, module: nn.Module) -> None:
        if path not in owners or path in skipped:
            return
        own = dict(module.named_parameters(path, recurse=False))
        for name in first.intersection(own):
            if not (own[name].is_floating_point() or own[name].dtype == torch.uint8):
                raise CannotStartEmpty(f"{name} is not a floating-point parameter")
            own[name].fill_(torch.nan if own[name].is_floating_point() else 255)
        before = {name: own[name].clone() for name in spared.intersection(own)}
        reseed("init", seed, path)
        owners[path].init_weights(module)
        for name, values in before.items():
            own[name].copy_(values)
        for name in sorted(last.intersection(own)):
            values = own[name]
            if values.isnan().any() if values.is_floating_point() else values.eq(255).all():
                raise CannotStartEmpty(f"init_weights does not fill {name}")

    return init
