"""The high points of a pass under each strategy: its trace, plus the gradients and buffers that
are alive by then. Weights, optimizer state and standing buffers come on top."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from isotrain.commands.planning.trace import Moment
from isotrain.zero import ChunkPlan


@dataclass
class Pass:
    moments: list[Moment]
    sizes: dict[str, int]  # each parameter's bytes
    trained: dict[str, int]  # the same, for those that get gradients
    homes: dict[str | None, str | None]  # each parameter's block, if it has one
    gradients: int  # the bytes that this rank ends up with
    ranks: int
    accumulates: bool  # then every pass but the first finds the gradients already there

    def ddp(self) -> Iterator[int]:
        for moment, _, arrived, _ in self._walk():
            yield moment.peak + (self._kept(arrived) if self.ranks == 1 else self.gradients)

    def zero(self, plan: ChunkPlan, exact: bool = False) -> Iterator[int]:
        whole, previous = sum(self.trained.values()), 0
        in_place = plan.stage == 1 and all(c.dtype == c.master_dtype for c in plan.chunks)
        block = max(self._by_block(self.trained).values(), default=0)
        for moment, size, arrived, in_block in self._walk():
            waiting, casts = plan.chunk_bytes, 0
            if plan.stage == 3:  # it reduces a block when the next begins, and drops its casts
                waiting = in_block if self.homes[moment.name] else block + plan.chunk_bytes
                waiting += block * exact  # until the next negotiation says that all ranks have it
                casts = max(moment.casts - block // 2, 0)
            pending = 0 if in_place else min(arrived, waiting + max(plan.window_bytes, previous))
            kept = self._kept(arrived - pending)
            if plan.stage == 1 and self.accumulates:
                kept = max(kept, whole)  # it reduces only after the last pass
            pending += 2 * min(arrived, max(plan.window_bytes, previous)) * plan.widens
            packing = moment.after + size + min(arrived, plan.chunk_bytes) * in_place
            yield max(moment.peak, packing) - casts + kept + pending
            previous = size

    def fsdp(self, gloo: bool, widening: int) -> Iterator[int]:
        """The parameters outside blocks are one unit, which is reduced last."""
        blocks, reduced = self._by_block(self.sizes), self._by_block(self.trained)
        root, block = sum(self.sizes.values()) - blocks.total(), max(blocks.values(), default=0)
        # A collective has a flat buffer beside the tensors, and gloo makes a copy of that.
        flats = 0 if self.ranks == 1 else 1 + gloo
        reducing = max(1 + widening, widening * (flats + 1 / self.ranks))
        late = block * (flats == 2)  # gloo's thread may not have freed its last copy
        order = list(dict.fromkeys(filter(None, (self.homes[m.name] for m in self.moments))))
        outside = 0
        yield self._kept(0) + (1 + flats) * root
        for moment, size, arrived, in_block in self._walk():
            held, home = self._kept(arrived - outside) + root + outside, self.homes[moment.name]
            if home is None:
                yield held + moment.peak + block + widening * late * (arrived > outside)
                outside += size
                if moment.name is None:  # backward begins by gathering again
                    yield held + moment.after + (1 + flats) * block + late
                continue
            place = order.index(home)
            ahead = sum(blocks[name] for name in order[place + 1 : place + 2] if flats)
            behind = widening * reduced[order[place - 1]] if place else 0
            held += ahead
            if late and not in_block:  # gloo copies the next block, and may still hold the last
                yield held + moment.after + blocks[home] + ahead + 2 * behind
            yield held + moment.peak + blocks[home] + in_block + behind
            yield held + moment.after + int((in_block + size) * reducing)
        yield self._kept(reduced.total()) + int(outside * reducing)

    def _walk(self) -> Iterator[tuple[Moment, int, int, int]]:
        """Each moment, with the bytes of its gradient, of all before it, and of its block's."""
        arrived: Counter[str | None] = Counter()
        for moment in self.moments:
            size, home = self.trained.get(moment.name or "", 0), self.homes[moment.name]
            yield moment, size, arrived.total(), arrived[home]
            arrived[home] += size

    def _kept(self, arrived: int) -> int:
        whole = sum(self.trained.values())
        return self.gradients if self.accumulates else self.gradients * arrived // whole

    def _by_block(self, sizes: dict[str, int]) -> Counter[str | None]:
        totals: Counter[str | None] = Counter()
        for name, size in sizes.items():
            totals[self.homes[name]] += size
        del totals[None]
        return totals
