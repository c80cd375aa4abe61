"""ZeRO under Accelerate: accelerate launch examples/zero_accelerate.py (on a CPU, use torchrun)"""

import torch
from accelerate import Accelerator
from torch import nn

from isotrain.zero import ZeroOptimizer

accelerator = Accelerator(cpu=not torch.cuda.is_available())
rank, ranks = accelerator.process_index, accelerator.num_processes

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 1))
zero = ZeroOptimizer(model, torch.optim.AdamW, lr=1e-2, stage=2, device=accelerator.device)
model, optimizer = accelerator.prepare(model, zero)  # in this order: ZeroOptimizer comes first
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=50)

for _ in range(50):
    x = torch.randn(64, 16)[rank::ranks].to(accelerator.device)
    loss = nn.functional.mse_loss(model(x), x.mean(1, keepdim=True) * 4)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()

accelerator.save(zero.full_model_state_dict(), "weights.pt")
accelerator.print(f"{zero.plan}\nloss {loss.item():.4f}")
accelerator.end_training()
