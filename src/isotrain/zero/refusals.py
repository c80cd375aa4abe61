"""Models that sharding would train wrongly are refused before anything is changed."""

import itertools
import zlib

import torch
from torch import nn

from .errors import ZeroError
from .peers import Peers
from .plan import ChunkPlan
from .torch_internals import is_wrapper_subclass


def check_model(model: nn.Module, stepped: set[int], taken: set[int], world_size: int) -> None:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ZeroError("ZeroOptimizer averages gradients itself. Give it the model without DDP.")
    if strangers := len(stepped - set(map(id, model.parameters()))):
        raise ZeroError(
            f"{strangers} of the optimizer's parameters are not in the model. "
            "Put all that is trained into one module, such as an nn.ModuleDict."
        )
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            if module.sparse and module.weight.requires_grad:
                raise ZeroError(
                    f"{name} makes sparse gradients, which cannot be sharded. Set sparse=False."
                )
            if module.max_norm is not None and world_size > 1:
                raise ZeroError(
                    f"With max_norm, {name} rewrites other rows on each rank. "
                    "Remove it, and renormalise the weight after each step."
                )
    spans = []
    for name, p in model.named_parameters():
        if id(p) in taken:  # by another ZeroOptimizer, which has checked it
            continue
        if nn.parameter.is_lazy(p):
            raise ZeroError(f"{name} is lazy and has no shape yet. Run one forward pass first.")
        if p.layout != torch.strided or is_wrapper_subclass(p):
            raise ZeroError(f"{name} is not a plain dense tensor, so it cannot be sharded.")
        if p.is_contiguous() or (p.dim() == 2 and p.detach().t().is_contiguous()):
            spans.append((p.data_ptr(), p.nbytes, name, id(p) in stepped))
    spans = sorted(span for span in spans if span[0] and span[1])
    for (start, nbytes, one, a), (following, _, other, b) in itertools.pairwise(spans):
        if following < start + nbytes and (a or b):
            raise ZeroError(
                f"{one} and {other} are two parameters in the same memory, which sharding would "
                "part. Tie them by assigning the same nn.Parameter to both."
            )


def check_same_plan(plan: ChunkPlan, peers: Peers) -> None:
    layout = [(spec.slots, spec.bounds[1], spec.dtype, spec.block) for spec in plan.chunks]
    checksum = zlib.crc32(repr((plan.stage, plan.chunk_bytes, layout)).encode())
    highest, lowest = peers.maximum(torch.tensor([checksum, -checksum], device="cpu"))().tolist()
    if highest != -lowest:
        raise ZeroError(
            "The ranks have different models or sharding options. "
            "Each needs the same parameters, frozen alike, and the same stage and chunk size."
        )
