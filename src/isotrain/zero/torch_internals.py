"""Every private name of torch that the project uses, so that a new torch breaks this file alone."""

import functools
import sys
from collections.abc import Callable
from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses import FakeTensorMode
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

DYNAMO = "torch._dynamo"  # slow to import, and every optimizer imports it

# Tensors

without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass
swap_contents = torch._C._swap_tensor_impl
has_storage = torch._C._has_storage
is_wrapper_subclass = is_traceable_wrapper_subclass
foreach_norm, foreach_mul_ = torch._foreach_norm, torch._foreach_mul_
in_function_transform = torch._C._are_functorch_transforms_active  # such as vmap
foreach_copy_, foreach_add_ = torch._foreach_copy_, torch._foreach_add_
version: Callable[[Tensor], int] = attrgetter("_version")  # counts writes in place


def tensor_without_values(cls: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_unreferenced(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor refers to this storage."""
    return torch._C._storage_Use_Count(storage._cdata) == 1


# Modules. The dicts are live: writing to them skips the checks and hooks of `setattr`.

BatchNorm = nn.modules.batchnorm._BatchNorm
parameter_slots: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffer_slots: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
unsaved_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Those that run before `forward`, and those that run after it."""
    return module._forward_pre_hooks, module._forward_hooks


# The keys of a module's `__dict__` that hold its parameters, and the hooks that ZeRO adds.
PARAMETERS = "_parameters"
HOOKS = {"_forward_pre_hooks", "_forward_hooks", "_forward_hooks_always_called"}
HOOKS |= {"_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_post_hooks"}


def spectral_norms(module: nn.Module) -> list[tuple[Any, str, tuple[str, str]]]:
    """For each on this module: the object and method that iterate, and the buffers u and v."""
    if isinstance(module, nn.utils.parametrizations._SpectralNorm) and "_u" in module._buffers:
        return [(module, "forward", ("_u", "_v"))]
    hooks = [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, SpectralNorm)]
    return [(hook, "compute_weight", (f"{hook.name}_u", f"{hook.name}_v")) for hook in hooks]


def materialise(model: nn.Module, device: torch.device) -> None:
    """Like `to_empty`, for the tensors on the meta device only."""
    model._apply(lambda t: torch.empty_like(t, device=device) if t.is_meta else t)


# Autograd

backward_id = torch._C._current_graph_task_id  # -1 outside a backward pass
running_node = torch._C._current_autograd_node


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_accumulating() -> bool:
    """Whether autograd is adding to a leaf's `grad` right now."""
    return isinstance(running_node(), torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def active_saved_tensor_hooks() -> tuple[Callable, Callable] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


# Optimizers


def has_step_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks)


def defaults_to_foreach(optimizer_class: Any) -> bool:
    """Whether it turns to `foreach` kernels on a GPU, as most of torch's optimizers do."""
    return hasattr(sys.modules[optimizer_class.__module__], "_default_to_fused_or_foreach")


# Process groups and FSDP


def device_types(group: Any) -> set[str]:
    return {device.type for device in group._device_types}


def group_timeout(group: Any, device: torch.device) -> timedelta:
    return group._get_backend(device).options._timeout


def reduce_unused_parameters(unit: Any) -> None:
    """Have FSDP send zeros for the gradients that a rank lacks, or ranks disagree on sizes."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):  # torch 2.13
        unit.set_reduce_scatter_unused_params(True)
    elif group := unit._get_fsdp_state()._fsdp_param_group:
        group.post_backward = functools.partial(_post_backward_with_zeros, group)


def initialise_fsdp(root: Any) -> None:
    """What FSDP does at its first forward pass, when it reads the dtypes of what is trainable."""
    root._get_fsdp_state()._lazy_init()


def _post_backward_with_zeros(group: Any, *arguments: Any) -> None:
    for held in group.fsdp_params:
        parameter = getattr(held, "_unsharded_param", None)
        if parameter is not None and parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    type(group).post_backward(group, *arguments)


# Tracing on fake tensors

CAST = torch.ops.aten._to_copy.default
ITEM = torch.ops.aten._local_scalar_dense.default
operator_schema: Callable[[Any], Any] = attrgetter("_schema")


def fake_tensor_mode() -> FakeTensorMode:
    mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    mode._allow_unsafe_data_ptr_access = False  # raise, and do not hand C code a null
    return mode
