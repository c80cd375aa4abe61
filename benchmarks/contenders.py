"""The model that bench.py trains, and each way of training it, at its best settings."""

import contextlib
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from isotrain.zero import ZeroOptimizer

ADAMW = {"lr": 3e-4, "weight_decay": 0.1, "fused": True}
CLIP = 1.0
Update = Callable[[list[Tensor]], Tensor]  # from this rank's micro-batches to their mean loss


@dataclass(frozen=True)
class Case:
    layers: int = 8
    width: int = 512
    vocab: int = 8192
    batch: int = 2  # sequences in a micro-batch
    length: int = 128
    micro_batches: int = 1
    ranks: int = 2


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(width // 64, 1)
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.tokens = nn.Embedding(case.vocab, case.width)
        self.positions = nn.Embedding(case.length, case.width)
        self.blocks = nn.ModuleList(Block(case.width) for _ in range(case.layers))
        self.norm = nn.LayerNorm(case.width)
        self.head = nn.Linear(case.width, case.vocab, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens[:, :-1]) + self.positions.weight
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), tokens[:, 1:].flatten())


def accumulate(model: Callable, batches: list[Tensor], no_sync: Callable) -> Tensor:
    losses = []
    for index, batch in enumerate(batches):
        with no_sync() if index < len(batches) - 1 else contextlib.nullcontext():
            loss = model(batch) / len(batches)
            loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def loop(model: nn.Module, optimizer: torch.optim.Optimizer, no_sync: Callable) -> Update:
    def update(batches: list[Tensor]) -> Tensor:
        loss = accumulate(model, batches, no_sync)
        if isinstance(optimizer, ZeroOptimizer):
            # Exact gradients are sums over the ranks, where the others are means.
            optimizer.clip_grad_norm_(CLIP, dist.get_world_size() if optimizer.exact else 1)
        else:
            nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return update


def passes_alone(model: GPT) -> Update:
    def update(batches: list[Tensor]) -> Tensor:
        loss = accumulate(model, batches, contextlib.nullcontext)
        model.zero_grad()
        return loss

    return update


def ddp(model: GPT, shard_state: bool = False) -> Update:
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if shard_state:
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **ADAMW
        )
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    return loop(wrapped, optimizer, wrapped.no_sync)


def fsdp(model: GPT, reshard: bool) -> Update:
    mesh = init_device_mesh(model.head.weight.device.type, (dist.get_world_size(),))
    for block in model.blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=reshard)
    root = fully_shard(model, mesh=mesh, reshard_after_forward=False)

    @contextlib.contextmanager
    def no_sync():
        root.set_requires_gradient_sync(False)
        yield
        root.set_requires_gradient_sync(True)

    return loop(model, torch.optim.AdamW(model.parameters(), **ADAMW), no_sync)


def deepspeed(model: GPT, stage: int) -> Update:
    on_gpu = model.head.weight.is_cuda
    os.environ.setdefault("DS_ACCELERATOR", "cuda" if on_gpu else "cpu")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # for inference; slow to build
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 2**22)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": stage, "overlap_comm": on_gpu, **buckets},
    }
    if stage == 3:  # its defaults keep a billion parameters gathered, which is stage 2
        config["zero_optimization"] |= {"stage3_max_reuse_distance": 0}
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def update(batches: list[Tensor]) -> Tensor:
        losses = []
        for index, batch in enumerate(batches):
            engine.set_gradient_accumulation_boundary(index == len(batches) - 1)
            loss = engine(batch) / len(batches)
            engine.backward(loss)
            engine.step()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    return update


def ours(model: GPT, stage: int, hold: bool = True, **options: Any) -> Update:
    optimizer = ZeroOptimizer(model, torch.optim.AdamW, stage=stage, **options, **ADAMW)
    return loop(model, optimizer, optimizer.no_sync if hold else contextlib.nullcontext)


ALONE, BASELINE = "forward and backward alone", "DDP"
CONTENDERS: dict[str, Callable[[GPT], Update]] = {
    ALONE: passes_alone,
    BASELINE: ddp,
    "torch ZeroRedundancyOptimizer": lambda model: ddp(model, shard_state=True),
    "FSDP2, parameters kept": lambda model: fsdp(model, reshard=False),
    "FSDP2, resharded": lambda model: fsdp(model, reshard=True),
}
if importlib.util.find_spec("deepspeed"):
    CONTENDERS |= {f"DeepSpeed stage {s}": lambda m, s=s: deepspeed(m, s) for s in (2, 3)}
CONTENDERS |= {f"ours, stage {s}": lambda m, s=s: ours(m, s) for s in (1, 2, 3)}
USUAL = list(CONTENDERS)

EVERY_PASS = {
    f"ours, stage {s}, without no_sync": lambda m, s=s: ours(m, s, hold=False) for s in (2, 3)
}
FIXED_SIZES = {
    f"ours, stage 2, {size}": lambda m, size=size: ours(m, 2, chunk_size=size)
    for size in ("64KiB", "1MiB", "4MiB", "16MiB", "64MiB")
}
# Each beside the stage as the trainer runs it without `exact`.
EXACT = {}
for s in (1, 2, 3):
    EXACT[f"stage {s}"] = lambda m, s=s: ours(m, s, hold=s == 1)
    EXACT[f"stage {s}, exact"] = lambda m, s=s: ours(m, s, exact=True)
CONTENDERS |= EVERY_PASS | FIXED_SIZES | EXACT
