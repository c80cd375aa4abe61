"""`exact` gradients for a model that is not sharded: summed by their owners, then sent to all."""

import torch
from torch import Tensor, nn

from .chunk import Chunk
from .negotiation import UPDATE
from .norm import clip
from .peers import Peers
from .reducer import Reducer
from .search import search_chunks


class ReplicatedGradients(Reducer):
    """Takes the place of DDP. `parameter.grad` is None until `clip_grad_norm_` has run."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        peers, named = Peers(None, device), dict(model.named_parameters())
        backend = "nccl" if peers.native else "gloo"
        plan = search_chunks(model, peers.size, backend=backend, exact=True)
        peers.reserve_tags(plan.num_chunks)
        chunks = [
            Chunk(spec, [named[slot.name] for slot in spec.slots], peers.rank, device, False)
            for spec in plan.chunks
        ]
        trained = {id(p) for p in named.values() if p.requires_grad}
        super().__init__(chunks, trained, plan, peers, exact=True)

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, grad_scale: float) -> Tensor:
        """Unscale and clip as `ZeroOptimizer` does, and give each used parameter its gradient."""
        self.barrier(UPDATE)
        self.agree()
        norm = clip(self, max_norm, grad_scale)
        self.apply_scale()
        for chunk, used in zip(self.chunks, self.used, strict=True):
            own, chunk.grad = chunk.grad, None
            if own is None or not any(used):
                continue
            flat = own if self.peers.size == 1 else own.new_empty(chunk.spec.bounds[-1])
            self.peers.gather(flat, own, chunk.spec).wait()
            for parameter, view, flag in zip(chunk.params, chunk.split(flat), used, strict=True):
                parameter.grad = view if flag else None
        return norm
