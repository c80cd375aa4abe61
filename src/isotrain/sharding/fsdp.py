"""torch's FSDP2, called directly: Accelerate's plugin gives DDP on a CPU."""

import contextlib
import functools
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from isotrain.config import Config
from isotrain.launch.ranks import Ranks
from isotrain.sharding.base import (
    Needs,
    Sharding,
    group_size_of,
    move_buffers,
    norm_of,
    rescale,
    weight_dtype,
)
from isotrain.sharding.fsdp_guard import ForwardGuard
from isotrain.sharding.fsdp_order import BlockOrder
from isotrain.sharding.fsdp_plain import PlainView, hook_ids
from isotrain.zero import Shard, find_blocks, initial_values, is_elementwise
from isotrain.zero.initial import Init
from isotrain.zero.torch_internals import initialise_fsdp, materialise, reduce_unused_parameters

_INSTEAD = "Use sharding=zero sharding.stage=3"


class Fsdp(Sharding):
    """The optimizer steps this rank's rows as plain tensors, so its state is like any other's."""

    OPTIONS = ("blocks", "group_size")

    def __init__(
        self,
        model: nn.Module,
        factory: functools.partial,
        groups: list[Any],
        ranks: Ranks,
        blocks: list[str] | None,
        param_dtype: torch.dtype | None,
        init: Init | None = None,
        group_size: int | None = None,
    ) -> None:
        self.check(Needs(optimizer_class=factory.func, model=model))
        self.model = self.forward = model
        self._ranks, self._group_size = ranks, group_size_of(group_size, ranks.size)
        self._replica, self._place = divmod(ranks.rank, self._group_size)
        self._used: set[str] = set()
        self._watched: set[str] = set()
        names = {parameter: name for name, parameter in model.named_parameters()}
        values = initial_values(model, init) if init else ()
        mine = {name: value[self._rows(value)].clone() for name, value in values}

        users_hooks = hook_ids(model.modules())
        self._shard(_separable(model, find_blocks(model, blocks)), param_dtype)
        if init:
            materialise(model, ranks.device)
        move_buffers(model, ranks.device)

        self._parameters: dict[str, Any] = dict(model.named_parameters())
        self.shards = []
        for name, parameter in self._parameters.items():
            local = parameter.detach().to_local()
            if name in mine:
                local.copy_(mine.pop(name))
            offset = self._rows(parameter).start * parameter.shape[1:].numel()
            shape = tuple(parameter.shape)
            self.shards.append(Shard(name, shape, offset, local, replica=self._replica))
        by_name = {shard.name: shard.values for shard in self.shards}
        groups = [{**g, "params": [by_name[names[p]] for p in g["params"]]} for g in groups]
        self.optimizer = self.inner = factory(groups)
        initialise_fsdp(model)  # now, while all that may ever train is trainable
        self._members = self._own_parameters()
        self._guard = ForwardGuard(self._units, self._members)
        hooks = hook_ids(model.modules()) - users_hooks
        self._plain = PlainView(model, self._members, hooks, self._order)

    @classmethod
    def arguments(cls, config: Config) -> dict[str, Any]:
        return super().arguments(config) | {"param_dtype": weight_dtype(config)}

    @staticmethod
    def shards_weights(config: Config) -> bool:
        return True

    @staticmethod
    def refusal(needs: Needs) -> str | None:
        if needs.exact:
            return f"cannot hold exact=true, since it sums in an order of its own. {_INSTEAD}"
        if needs.device == "mps":
            return "does not run on device=mps. Use device=cpu"
        if needs.optimizer_class and not is_elementwise(needs.optimizer_class):
            return f"cuts tensors, which {needs.optimizer_class.__name__} needs whole. {_INSTEAD}"
        parameters = dict(needs.model.named_parameters()) if needs.model is not None else {}
        for name, parameter in parameters.items():
            if parameter.ndim == 0 or not parameter.is_contiguous():
                return f"cannot cut {name}: a scalar, or strided. {_INSTEAD}"
        for name, module in needs.model.named_modules() if needs.model is not None else ():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
                return f"cannot cut the sparse gradient of {name}. Use sharding=ddp"
        if len({p.dtype for p in parameters.values() if p.requires_grad}) > 1:
            return f"needs trained parameters of one dtype. {_INSTEAD}"
        return None

    def _rows(self, tensor: Tensor) -> slice:
        each = -(-len(tensor) // self._group_size)
        return slice(min(each * self._place, len(tensor)), each * (self._place + 1))

    def _shard(self, blocks: dict[str, nn.Module], param_dtype: torch.dtype | None) -> None:
        device = self._ranks.device
        if not dist.is_initialized():
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        if (replicas := self._ranks.size // self._group_size) > 1:
            shape, axes = (replicas, self._group_size), ("replicate", "shard")
            mesh = init_device_mesh(device.type, shape, mesh_dim_names=axes)
        else:
            mesh = init_device_mesh(device.type, (self._ranks.size,))
        self._group = mesh.get_group(mesh.ndim - 1)
        reduce_dtype = torch.float32 if param_dtype else None
        policy = MixedPrecisionPolicy(param_dtype, reduce_dtype, cast_forward_inputs=False)
        self._units: dict[str, Any] = {**blocks, "": self.model}
        order = self._order = BlockOrder(self._units, self._ranks)
        for path, unit in self._units.items():
            # Backward begins with the root, so that would only be gathered again at once.
            fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=bool(path))
            reduce_unused_parameters(unit)
            unit.register_forward_pre_hook(functools.partial(self._watch, path))
            check = functools.partial(order.enter, path) if path else order.begin
            unit.register_forward_pre_hook(torch.compiler.disable(check), prepend=True)
        self.model.register_forward_hook(torch.compiler.disable(order.end))
        self.model.register_forward_hook(_reshard_unless_training)

    def _own_parameters(self) -> dict[str, dict[str, Any]]:
        """Each unit's DTensors, by name. Those in no block are the root's."""
        left, members = dict(self._parameters), {}
        for path, unit in self._units.items():
            names = [name for name, _ in unit.named_parameters(path) if name in left]
            members[path] = {name: left.pop(name) for name in names}
        return members

    def in_hook(self) -> contextlib.AbstractContextManager:
        self.refresh()
        return self._plain.applied(self.shards)

    def rejoin(self) -> None:
        self._order.rejoin()
        # A pass that raised has left the root gathered, and FSDP takes it for still running.
        self.model.set_reshard_after_forward(True, recurse=False)
        self.refresh()
        self.model.set_reshard_after_forward(False, recurse=False)

    def keep_edits(self) -> None:
        self.refresh()  # after a pass with no backward, the root is still gathered

    def _watch(self, path: str, unit: nn.Module, _: Any) -> None:
        """Note which gathered parameters get a gradient: FSDP gives the others zeros."""
        for name in self._members[path].keys() - self._watched:
            if (parameter := self.model.get_parameter(name)).requires_grad:  # perhaps only later
                self._watched.add(name)
                parameter.register_post_accumulate_grad_hook(lambda _, n=name: self._used.add(n))

    def gradients(self) -> tuple[list[Shard], float]:
        self._guard.check_sharded()
        used = self._ranks.sum(dict.fromkeys(self._used, 1))
        for shard in self.shards:
            if shard.name in used and shard.values.numel():
                shard.values.grad = self._parameters[shard.name].grad.to_local()
        return super().gradients()

    def clip(self, max_norm: float, loss_scale: float) -> Tensor:
        gradients = [piece.values for piece in self.gradients()[0]]
        square = norm_of(gradients, self._ranks.device).square()
        dist.all_reduce(square, group=self._group)
        return rescale(gradients, square.sqrt(), max_norm, loss_scale)

    def zero_grad(self) -> None:
        self._used.clear()
        self.optimizer.zero_grad()
        for parameter in self._parameters.values():
            parameter.grad = None

    def refresh(self) -> None:
        for unit in self._units.values():
            unit.reshard()


def _reshard_unless_training(root: Any, *_: Any) -> None:
    if not torch.is_grad_enabled():
        root.reshard()


def _separable(model: nn.Module, blocks: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """The blocks that share no parameter with the rest. The others are sharded with the root."""

    def uses(module: nn.Module) -> Counter:
        return Counter(p for _, p in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return {
        path: block
        for path, block in blocks.items()
        if block is not model and all(everywhere[p] == n for p, n in uses(block).items())
    }
