"""ZeRO in a plain PyTorch loop: torchrun --standalone --nproc-per-node 2 examples/zero_bare.py"""

import os

import torch
import torch.distributed as dist
from torch import nn

from isotrain.zero import ZeroOptimizer

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 1)).to(device)
optimizer = ZeroOptimizer(model, torch.optim.AdamW(model.parameters(), lr=1e-2), stage=3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=50)

for _ in range(50):
    x = torch.randn(64, 16)[rank::ranks].to(device)
    loss = nn.functional.mse_loss(model(x), x.mean(1, keepdim=True) * 4)
    loss.backward()
    optimizer.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()

weights = optimizer.full_model_state_dict()  # every rank calls it; rank 0 receives it
if rank == 0:
    torch.save(weights, "weights.pt")
    print(f"{optimizer.plan}\nloss {loss.item():.4f}")
dist.destroy_process_group()
