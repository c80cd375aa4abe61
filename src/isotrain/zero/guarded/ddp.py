"""Keep DDP, which `accelerator.prepare` adds, from averaging the gradients a second time."""

import functools
import gc

import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ..errors import ZeroError
from ..hooks import sharded


def watch_for_ddp(stepped: set[int]) -> None:
    """A DDP that is there already has a bucket for every gradient. It fails if it is used."""
    _hook_ddp_constructor()
    # A module does not know what wraps it.
    alive = gc.get_objects() if dist.is_available() and dist.is_initialized() else []
    for ddp in [one for one in alive if issubclass(type(one), DistributedDataParallel)]:
        if not hasattr(ddp, "module"):  # its constructor failed
            continue
        named = ddp.module.named_parameters()
        if any(id(p) in stepped and name not in ddp.parameters_to_ignore for name, p in named):
            ddp.register_forward_pre_hook(_refuse)


@functools.cache
def _hook_ddp_constructor() -> None:
    register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    """DDP's constructor calls this when it has its list of parameters to ignore, and no buckets."""
    if not isinstance(parent, DistributedDataParallel) or name != "module" or model is None:
        return
    ours, trained = sharded(), [p for p in model.parameters() if p.requires_grad]
    if trained and all(id(p) in ours for p in trained):
        # DDP insists on one parameter, and is then told never to reduce it.
        ours.remove(id(min(trained, key=lambda p: p.numel())))
        parent.register_forward_pre_hook(_without_sync)
    for key, p in model.named_parameters(remove_duplicate=False):
        if id(p) in ours:  # DDP spells the root's own parameters in both ways
            parent.parameters_to_ignore.update([key, f".{key}"])


def _without_sync(ddp: DistributedDataParallel, _: object) -> None:
    ddp.require_backward_grad_sync = ddp.static_graph = False


def _refuse(ddp: DistributedDataParallel, _: object) -> None:
    raise ZeroError(
        "This DDP was built before the ZeroOptimizer, and both would average the gradients. "
        "Build the ZeroOptimizer first, then call accelerator.prepare(model, optimizer)."
    )
