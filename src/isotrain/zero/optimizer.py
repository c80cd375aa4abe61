"""ZeRO around any torch optimizer, hooked into the model in place."""

import logging
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import inner, store
from .blocks import BlockNames, children_of, find_blocks
from .chunk import Chunk
from .errors import ZeroError
from .gatherer import Gatherer
from .hooks import hook_model, hooked, take_over
from .initial import Init, deal
from .norm import clip
from .peers import Peers
from .reducer import COLLECT, REFRESH, UPDATE, Reducer, weakly
from .refusals import check_model, check_same_plan
from .search import search_chunks
from .shard import Shard

log = logging.getLogger(__name__)


class ZeroOptimizer(Optimizer):
    """Shard optimizer state (stage 1), gradients too (2), and parameters too (3) across ranks.

    `optimizer` is an instance, which is converted in place, or a class, which is called with this
    rank's shards of `params` and with `arguments`. Gradients leave `parameter.grad` during backward
    and are used up by `step`. All ranks call every method but `zero_grad`, `no_sync`, `shards` and
    the two for the optimizer's own state dict.

    With `exact`, gradients are summed, not averaged, in the order of passes and then of ranks.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Callable[..., Optimizer],
        *,
        stage: int = 2,
        chunk_size: int | str = "auto",
        params: Iterable[Any] | None = None,
        blocks: BlockNames = None,
        offload: bool = False,
        param_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        init: Init | None = None,
        process_group: Any = None,
        elementwise: bool | None = None,
        exact: bool = False,
        **arguments: Any,
    ) -> None:
        optimizer_class: Any = type(optimizer) if isinstance(optimizer, Optimizer) else optimizer
        groups = inner.parameter_groups(model, optimizer, params, arguments)
        stepped = {id(p): p for group in groups for p in group["params"]}
        self.model, self.stage, self.exact = model, stage, exact
        self._peers = peers = Peers(process_group, _device_of(stepped.values(), device))
        take_over(model, set(stepped), stage)
        check_model(model, set(stepped), peers.size)
        named = dict(model.named_parameters())
        if outside := [
            name for name, p in named.items() if p.requires_grad and id(p) not in stepped
        ]:
            log.warning(
                f"{len(outside)} trainable parameters, such as {outside[0]}, are not in this "
                "optimizer. It will not average, clip or step their gradients."
            )

        modules = find_blocks(model, blocks) if stage == 3 else {}
        if elementwise is None:
            elementwise = inner.is_elementwise(optimizer_class)
        self.plan = search_chunks(
            model,
            peers.size,
            stage=stage,
            chunk_size=chunk_size,
            whole_tensors=not elementwise,
            blocks=list(modules.values()),
            params=stepped.values(),
            param_dtype=param_dtype,
            backend="nccl" if peers.native else "gloo",
            exact=exact,
        )
        check_same_plan(self.plan, peers)
        peers.reserve_tags(self.plan.num_chunks)
        self._given_dtypes = {name: p.dtype for name, p in named.items()}
        self._chunks = [
            Chunk(
                spec, [named[slot.name] for slot in spec.slots], peers.rank, peers.device, offload
            )
            for spec in self.plan.chunks
        ]
        deal(model, self._chunks, peers, init, param_dtype)

        shards = {
            id(c.params[piece.slot]): shard for c in self._chunks for piece, shard in c.shards
        }
        self.inner = inner.build(optimizer, groups, shards, arguments)
        super().__init__([{"params": []}], self.inner.defaults)
        self._share_inner(self.inner)
        self.inner.register_load_state_dict_post_hook(weakly(self._share_inner))

        shared = self._chunks, set(stepped), self.plan, peers
        if all(chunk.resident for chunk in self._chunks):
            if stage == 3:
                log.warning("Stage 3 found no blocks, so it saves no more than stage 2. Name some.")
            self._reducer = Reducer(*shared, exact)
        else:
            # Where blocks had to be guessed, ranks are free to run different ones.
            listed = modules if blocks is not None else dict(children_of(model, nn.ModuleList))
            self._reducer = Gatherer(*shared, model, modules, set(listed), exact)
        hook_model(model, self._reducer)

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, grad_scale: float = 1.0) -> Tensor:
        """Divide by `grad_scale`, clip, and return the global norm, which all ranks share."""
        return clip(self._finish_gradients(), max_norm, grad_scale)

    def gradient_shards(self) -> list[Shard]:
        """Views of this rank's part of each gradient: the sum over ranks, before any clipping."""
        return self._finish_gradients().gradient_shards()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        with torch.no_grad():
            reducer = self._finish_gradients()
            reducer.keep_edits()
            used = zip(self._chunks, reducer.used, strict=True)
            active = [(chunk, flags) for chunk, flags in used if any(flags)]
            inner.step(self.inner, active, reducer)
            reducer.clear()
            self._publish([chunk for chunk, _ in active])
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._reducer.zero_grad(set_to_none)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate whole gradients locally: fewer exchanges, at stage 1's gradient memory."""
        before, self._reducer.syncing = self._reducer.syncing, False
        try:
            yield
        finally:
            self._reducer.syncing = before

    def standing_in(self) -> AbstractContextManager:
        """With `exact`: wraps a pass that only keeps this rank in step, and adds nothing."""
        return self._reducer.standing_in()

    @property
    def backward_passes(self) -> int:
        """With `exact`: how many backward passes have given gradients on this rank."""
        return self._reducer.passes

    @torch.no_grad()
    def keep_edits(self) -> None:
        """Make the shards match the model, after its parameters were written. `step` does too."""
        self._reducer.barrier(COLLECT)
        self._reducer.keep_edits()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ZeroError(
                "Parameters cannot be added once they are sharded. Include them from the start, "
                "frozen if need be, or build a new ZeroOptimizer."
            )
        super().add_param_group(param_group)

    def shards(self) -> list[Shard]:
        """What this rank owns of every parameter, in the model's order."""
        owned = {shard.name: shard for chunk in self._chunks for _, shard in chunk.shards}
        chunked = {slot.name for spec in self.plan.chunks for slot in spec.slots}
        return [
            owned.get(name) or Shard(name, tuple(p.shape), 0, p, replicated=True)
            for name, p in self.model.named_parameters()
            if name in owned or name not in chunked
        ]

    @torch.no_grad()
    def refresh(self) -> None:
        """Make the model match the shards, after their values were written in place."""
        self._share_inner(self.inner)  # a load through its own load_state_dict makes new groups
        self._reducer.release(keep_edits=False)
        self._reducer.barrier(REFRESH)
        self._publish(self._chunks)

    @torch.no_grad()
    def full_model_state_dict(self) -> dict[str, Any]:
        """On rank 0, CPU copies in the dtypes that the model came with. Elsewhere, empty."""
        self.keep_edits()
        values = {}
        for chunk in self._chunks:
            master = chunk.master.to(chunk.device)
            flat = master.new_empty(chunk.spec.bounds[-1])
            self._peers.gather(flat, master, chunk.spec).wait()
            for p, slot, view in zip(
                chunk.params, chunk.spec.slots, chunk.split(flat), strict=True
            ):
                if self._peers.rank == 0:
                    values[id(p)] = view.to("cpu", self._given_dtypes[slot.name], copy=True)
        state = self.model.state_dict(keep_vars=True)
        for key, value in state.items():
            if isinstance(value, Tensor) and self._peers.rank == 0:
                known, dtype = values.get(id(value)), self._given_dtypes.get(key)
                state[key] = value.detach().to("cpu", dtype, copy=True) if known is None else known
        return state if self._peers.rank == 0 else {}

    def state_dict(self) -> dict[str, Any]:
        """This rank's share, for the same layout. `save` writes one for any layout."""
        masters = [chunk.master for chunk in self._chunks if chunk.master is not chunk.own]
        return {**self.inner.state_dict(), "layout": self._layout(), "masters": masters}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        masters = [chunk.master for chunk in self._chunks if chunk.master is not chunk.own]
        if state_dict.get("layout") != self._layout() or len(state_dict["masters"]) != len(masters):
            raise ZeroError(
                "This state dict is from another rank, layout or optimizer. Use save() and load() "
                "across layouts; load a plain optimizer's state into it before wrapping it."
            )
        self.inner.load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        for master, saved in zip(masters, state_dict["masters"], strict=True):
            master.copy_(saved)

    def save(self, folder: str | os.PathLike, **meta: Any) -> None:
        """Write weights and optimizer state by parameter name, each rank its own share."""
        self.keep_edits()
        store.save(folder, self._stored(), meta, self._peers.group)

    def load(self, folder: str | os.PathLike) -> dict[str, Any]:
        """Restore what `save` wrote on any layout, and return its `meta`."""
        self.keep_edits()
        meta = store.load(folder, self._stored(), self._peers.group)
        self.refresh()
        return meta

    def _stored(self) -> store.State:
        return store.State(self.model, self.inner, self.shards())

    def _layout(self) -> str:
        shards = ((shard.name, shard.offset, shard.values.numel()) for shard in self.shards())
        return f"{zlib.crc32(repr(list(shards)).encode()):08x}"

    def _share_inner(self, optimizer: Optimizer) -> None:
        self.param_groups, self.state = optimizer.param_groups, optimizer.state

    def _finish_gradients(self) -> Reducer:
        if self._reducer not in hooked:
            raise ZeroError("A newer ZeroOptimizer has taken over this one's parameters.")
        self._reducer.barrier(UPDATE)
        self._reducer.agree()
        return self._reducer

    def _publish(self, chunks: list[Chunk]) -> None:
        transfers = []
        for chunk in chunks:
            chunk.publish()
            if chunk.resident:
                transfers.append(self._peers.gather(chunk.flat, chunk.own, chunk.spec))
        for transfer in transfers:
            transfer.wait()


def _device_of(params: Iterable[Tensor], wanted: torch.device | str | None) -> torch.device:
    devices = {p.device for p in params if not p.is_meta} if wanted is None else {wanted}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise ZeroError(f"The parameters are on {names}. Move them to one device, or pass device=.")
    # This turns `cuda` into the current GPU, and `cpu:0` into `cpu`.
    device = torch.empty(0, device=devices.pop() if devices else "cpu").device
    return torch.device("cpu") if device.type == "cpu" else device
