"""ZeRO around any torch optimizer, hooked into the model in place."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import inner, store
from .blocks import BlockNames, find_blocks
from .chunk import Chunk
from .errors import ZeroError
from .gatherer import Gatherer
from .guarded.ddp import watch_for_ddp
from .guarded.facade import Facade
from .guarded.recut import layout_key, layout_under, recut
from .guarded.shares import accelerate_is_saving, other_shares
from .guarded.trial import check_splitting
from .hooks import hook_model, hooked, take_over
from .initial import Init, broadcast_initial_weights
from .negotiation import COLLECT, JOIN, READ, REFRESH, UPDATE
from .norm import clip
from .overlap import Arrivals
from .peers import connect
from .reducer import Reducer
from .refusals import check_model, check_same_plan
from .search import VERSION, search_chunks
from .shard import Shard
from .store.hidden import inner_optimizers

log = logging.getLogger(__name__)


class ZeroOptimizer(Facade):
    """Shard optimizer state (stage 1), gradients too (2), and parameters too (3) across ranks.

    `optimizer` is an instance, which is converted in place, or a class, which is called with this
    rank's shards of `params` and with `arguments`. Gradients are sharded during backward and are
    used up by `step`. All ranks call every method but `zero_grad`, `no_sync`, `shards` and the two
    for the optimizer's own state dict. Other attributes are the inner optimizer's.

    With `exact`, gradients are summed, not averaged, in the order of passes and then of ranks.
    `guarded=False` is for a loop that uses only the methods here: `parameter.grad` stays None, and
    nothing watches or tries the inner optimizer.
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
        guarded: bool = True,
        group_size: int | None = None,
        overlap: bool = False,
        **arguments: Any,
    ) -> None:
        optimizer_class: Any = type(optimizer) if inner.is_built(optimizer) else optimizer
        groups = inner.parameter_groups(model, optimizer, params, arguments)
        stepped = {id(p): p for group in groups for p in group["params"]}
        self.model, self.stage, self.exact = model, stage, exact
        device = _device_of(stepped.values(), device)
        self._peers = peers = connect(process_group, device, group_size)
        if exact and peers.everyone is not peers:
            raise ZeroError("exact cannot hold with group_size, which sums group by group.")
        if guarded and peers.size > 1 and elementwise is None:
            check_splitting(optimizer, groups, arguments, peers.device)
        taken = take_over(set(stepped))
        check_model(model, set(stepped), taken, peers.everyone.size)
        watch_for_ddp(set(stepped))
        named = dict(model.named_parameters())
        if outside := [
            n
            for n, p in named.items()
            if p.requires_grad and id(p) not in stepped and id(p) not in taken
        ]:
            log.warning(
                f"{len(outside)} trainable parameters, such as {outside[0]}, are not in this "
                "optimizer. It will not average, clip or step their gradients."
            )

        modules = find_blocks(model, blocks) if stage == 3 else {}
        if elementwise is None:
            elementwise = inner.is_elementwise(optimizer_class)
        search = partial(
            search_chunks,
            model,
            peers.size,
            stage=stage,
            chunk_size=chunk_size,
            whole_tensors=not elementwise,
            blocks=list(modules.values()),
            params=stepped.values(),
            exclude=[p for p in named.values() if id(p) in taken],
            param_dtype=param_dtype,
            backend="nccl" if peers.native else "gloo",
            exact=exact,
        )
        self.plan = search()
        self._earlier_plans = {version: search(version=version) for version in range(1, VERSION)}
        names = {id(p): name for name, p in named.items()}
        self._group_names = [[names[id(p)] for p in group["params"]] for group in groups]
        check_same_plan(self.plan, peers.everyone)
        peers.reserve_tags(self.plan.num_chunks)
        self._given_dtypes = {name: p.dtype for name, p in named.items()}
        self._chunks = [
            Chunk(
                spec,
                [named[s.name] for s in spec.slots],
                peers.rank,
                device,
                offload,
                peers.replica,
            )
            for spec in self.plan.chunks
        ]
        broadcast_initial_weights(model, self._chunks, peers.everyone, init, param_dtype, taken)

        shards = {
            id(c.params[piece.slot]): shard for c in self._chunks for piece, shard in c.shards
        }
        built = inner.build(optimizer, groups, shards, arguments)
        super().__init__([{"params": []}], getattr(built, "defaults", {}))
        del self.param_groups, self.state  # `__getattr__` finds the inner optimizer's
        self.inner = built

        shared = self._chunks, set(stepped), self.plan, peers
        if all(chunk.resident for chunk in self._chunks):
            if stage == 3 and not self.plan.whole_blocks:
                log.warning("Stage 3 found no blocks, so it saves no more than stage 2. Name some.")
            self._reducer = Reducer(*shared, exact)
        else:
            self._reducer = Gatherer(*shared, model, modules, exact)
        if overlap:
            arrivals = Arrivals(self._chunks, find_blocks(model, blocks).values())
            self._reducer.arrivals = arrivals
            self._reducer.handles += arrivals.handles
        hook_model(model, self._reducer)
        self._keys = {
            id(p): (name, shards[id(p)].values if id(p) in shards else None)
            for name, p in named.items()
            if id(p) in stepped and guarded
        }
        self._wraps = bool(inner_optimizers(built))
        self._mark_published()
        if guarded:
            self._guard()

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, grad_scale: float = 1.0) -> Tensor:
        """Divide by `grad_scale`, clip, and return the global norm, which all ranks share."""
        return clip(self._finish_gradients(), max_norm, grad_scale)

    def gradient_shards(self) -> list[Shard]:
        """Views of this rank's part of each gradient: the sum over ranks, before any clipping."""
        return self._finish_gradients().gradient_shards()

    @torch.no_grad()
    def full_gradient(self, parameter: Tensor) -> Tensor | None:
        """On every rank, a copy of what `step` would get. None if no rank has a gradient."""
        places = ((c, i) for c in self._chunks for i, p in enumerate(c.params) if p is parameter)
        chunk, index = next(places, (None, 0))
        if chunk is None:
            raise ZeroError("full_gradient takes one of the parameters that this optimizer steps.")
        reducer, slot = self._finish_gradients(READ), chunk.spec.slots[index]
        if not reducer.used[chunk.spec.index][index]:
            return None
        bounds = tuple(min(max(b - slot.start, 0), slot.numel) for b in chunk.spec.bounds)
        start, (low, high) = slot.start - chunk.range.start, bounds[chunk.rank :][:2]
        own = chunk.gradient()[start + low : start + high] * reducer.scale / reducer.divisor
        flat = own.new_empty(slot.numel)
        self._peers.gather(flat, own, replace(chunk.spec, bounds=bounds)).wait()
        return flat.as_strided(slot.shape, slot.stride).to(chunk.spec.dtype)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        with torch.no_grad():
            reducer = self._finish_gradients()
            reducer.keep_edits()
            used = zip(self._chunks, reducer.used, strict=True)
            active = [(chunk, flags) for chunk, flags in used if any(flags)]
            with self._running_inner():
                inner.step(self.inner, active, reducer, closure is not None, loss)
            reducer.clear()
            # A wrapper such as Lookahead also moves the weights that had no gradient this time.
            moved = [
                c
                for c, flags in zip(self._chunks, reducer.had_grad, strict=True)
                if any(flags) or (self._wraps and c.spec.trainable)
            ]
            self._publish(moved, reducer.arrivals)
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

    def wait_for_weights(self) -> None:
        """With `overlap`: finish the last step's gather, before the shards are written."""
        if self._reducer.arrivals:
            self._reducer.arrivals.wait()

    def barrier(self) -> None:
        """Wait for all ranks, and meanwhile serve the passes that they still run."""
        self._reducer.barrier(JOIN)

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
        if "inner" in vars(self):
            raise ZeroError(
                "Parameters cannot be added once they are sharded. Include them from the start, "
                "frozen if need be, or build a new ZeroOptimizer."
            )
        super().add_param_group(param_group)

    def shards(self) -> list[Shard]:
        """What this rank owns of every parameter, in the model's order."""
        owned = {shard.name: shard for chunk in self._chunks for _, shard in chunk.shards}
        chunked = {slot.name for chunk in self._chunks for slot in chunk.spec.slots}
        return [
            owned.get(name) or Shard(name, tuple(p.shape), 0, p, replicated=True)
            for name, p in self.model.named_parameters()
            if name in owned or name not in chunked
        ]

    @torch.no_grad()
    def refresh(self) -> None:
        """Make the model match the shards, after their values were written in place."""
        self._reducer.release(keep_edits=False)
        self._reducer.barrier(REFRESH)
        self._publish(self._chunks)

    @torch.no_grad()
    def full_model_state_dict(self) -> dict[str, Any]:
        """On rank 0, CPU copies in the dtypes that the model came with. Elsewhere, empty."""
        values, keeps = {}, self._peers.everyone.rank == 0
        with self._shards_up_to_date():
            for chunk in self._chunks:
                master = chunk.master.to(chunk.device)
                flat = master.new_empty(chunk.spec.bounds[-1])
                self._peers.gather(flat, master, chunk.spec).wait()
                parts = zip(chunk.params, chunk.spec.slots, chunk.split(flat), strict=True)
                for p, slot, view in parts if keeps else ():
                    values[id(p)] = view.to("cpu", self._given_dtypes[slot.name], copy=True)
            state = self.model.state_dict(keep_vars=True)
            for key, value in state.items() if keeps else ():
                if isinstance(value, Tensor):
                    known, dtype = values.get(id(value)), self._given_dtypes.get(key)
                    state[key] = (
                        value.detach().to("cpu", dtype, copy=True) if known is None else known
                    )
        return state if keeps else {}

    def state_dict(self) -> dict[str, Any]:
        """This rank's share, for the same layout. `save` writes one for any layout."""
        masters = [c.current_master() for c in self._chunks if c.master is not c.own]
        share = {**self.inner.state_dict(), "layout": self._layout(), "masters": masters}
        share["plan_version"] = VERSION
        if self._peers.everyone.size > 1 and accelerate_is_saving():
            self._reducer.barrier(COLLECT)
            return share | {"others": other_shares(share, self._peers.everyone)}
        return share

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        chunks, layout = [c for c in self._chunks if c.master is not c.own], self._layout()
        plan = self._earlier_plans.get(state_dict.get("plan_version", 1), self.plan)
        if moved := plan.chunks != self.plan.chunks:
            layout = layout_under(plan, self._peers.rank, self.model)
        shares = [state_dict, *state_dict.get("others", ())]
        share = dict(next((share for share in shares if share.get("layout") == layout), {}))
        if moved and not self._peers.maximum(torch.tensor([int(not share)], device="cpu"))():
            share = recut(share, plan, self._chunks, self._group_names, self._peers)
        elif moved:
            share = {}
        if not share or len(share["masters"]) != len(chunks):
            raise ZeroError(
                "This state dict is from another rank, layout or optimizer. Use save() and load() "
                "across layouts; load a plain optimizer's state into it before wrapping it."
            )
        for chunk, saved in zip(chunks, share["masters"], strict=True):
            chunk.set_master(saved)
        ours = ("layout", "masters", "others", "plan_version")
        self.inner.load_state_dict({key: item for key, item in share.items() if key not in ours})

    def save(self, folder: str | os.PathLike, **meta: Any) -> None:
        """Write weights and optimizer state by parameter name, each rank its own share."""
        with self._shards_up_to_date():
            store.save(folder, self._stored(), meta, self._peers.everyone.group)

    def load(self, folder: str | os.PathLike) -> dict[str, Any]:
        """Restore what `save` wrote on any layout, and return its `meta`."""
        with self._shards_up_to_date() as undo:
            undo.pop_all()
            meta = store.load(folder, self._stored(), self._peers.everyone.group)
        self.refresh()
        return meta

    @contextmanager
    def _shards_up_to_date(self) -> Iterator[ExitStack]:
        """The shards match the model, whose weights may have been swapped in only for a while."""
        self._reducer.barrier(COLLECT)
        with ExitStack() as undo:
            self._reducer.keep_edits(undo)
            for shard in self.shards():  # all ranks gather what another ZeroOptimizer has sharded
                shard.values.data_ptr()
            yield undo

    def _stored(self) -> store.State:
        return store.State(self.model, self.inner, self.shards())

    def _layout(self) -> str:
        return layout_key((s.name, s.offset, s.values.numel()) for s in self.shards())

    def _finish_gradients(self, place: int = UPDATE) -> Reducer:
        if self._reducer not in hooked:
            raise ZeroError("A newer ZeroOptimizer has taken over this one's parameters.")
        self._reducer.barrier(place)
        self._reducer.agree()
        return self._reducer

    def _publish(self, chunks: list[Chunk], arrivals: Arrivals | None = None) -> None:
        transfers = []
        for chunk in chunks:
            chunk.publish()
            if chunk.resident:
                transfers.append((chunk, self._peers.gather(chunk.flat, chunk.own, chunk.spec)))
        self._mark_published()
        for chunk, transfer in transfers:
            arrivals.expect(chunk, transfer) if arrivals else transfer.wait()

    def _mark_published(self) -> None:
        for chunk in self._chunks:
            chunk.mark_published()


def _device_of(params: Iterable[Tensor], wanted: torch.device | str | None) -> torch.device:
    devices = {p.device for p in params if not p.is_meta} if wanted is None else {wanted}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise ZeroError(f"The parameters are on {names}. Move them to one device, or pass device=.")
    # This turns `cuda` into the current GPU, and `cpu:0` into `cpu`.
    device = torch.empty(0, device=devices.pop() if devices else "cpu").device
    return torch.device("cpu") if device.type == "cpu" else device
