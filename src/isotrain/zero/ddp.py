"""Keep DDP, which `accelerator.prepare` adds, from averaging the gradients a second time."""

from weakref import WeakSet

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .errors import ZeroError
from .hooks import sharded

_wrappers: WeakSet[DistributedDataParallel] = WeakSet()


def refuse_earlier_ddp(stepped: set[int]) -> None:
    """A DDP that is there already has a bucket for every gradient. It fails if it is used."""
    for ddp in _wrappers:
        named = ddp.module.named_parameters()
        if any(id(p) in stepped and name not in ddp.parameters_to_ignore for name, p in named):
            ddp.register_forward_pre_hook(_refuse)


def _on_new_child(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    """DDP's constructor calls this when it has its list of parameters to ignore, and no buckets."""
    if not isinstance(parent, DistributedDataParallel) or name != "module" or model is None:
        return
    _wrappers.add(parent)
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


register_module_module_registration_hook(_on_new_child)
