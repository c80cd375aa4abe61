"""A GPT in plain PyTorch. It knows nothing of processes, sharding or accumulation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        # Each is [batch, heads, length, width / heads].
        query, key, value = (
            part.view(batch, length, self.heads, -1).transpose(1, 2)
            for part in self.qkv(x).split(width, dim=2)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).reshape(batch, length, width))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.attention = Attention(width, heads)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    """`vocab_size` and `seq_len` come from the data's `info`, and the rest from the YAML."""

    def __init__(
        self, vocab_size: int, seq_len: int, layers: int, heads: int, width: int, dropout: float
    ) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"width={width} must be a multiple of heads={heads}.")
        self.embedding = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(seq_len, width)
        # The children of a ModuleList are what ZeRO stage 3 and FSDP gather one at a time.
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.apply(self.init_weights)

    def init_weights(self, module: nn.Module) -> None:
        """Fill one module's own parameters. With this, no rank has to build the whole model."""
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=0.02)
        elif isinstance(module, nn.LayerNorm):
            nn.init.ones_(module.weight)

    def logits(self, tokens: Tensor) -> Tensor:
        """Scores for the token after each position. `isotrain sample` calls this."""
        positions = torch.arange(tokens.size(1), device=tokens.device)
        x = self.embedding(tokens) + self.positions(positions)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Sums, never means. Each is logged, and those that start with `loss` are trained."""
        logits = self.logits(batch["tokens"]).flatten(0, 1).float()
        targets = batch["targets"].flatten()
        return {
            "loss": F.cross_entropy(logits, targets, reduction="sum"),
            "accuracy": (logits.argmax(1) == targets).sum(),
        }

    def counts(self, batch: dict[str, Tensor]) -> dict[str, int]:
        """What each sum is divided by, once these are added up over the global batch."""
        tokens = batch["targets"].numel()
        return {"loss": tokens, "accuracy": tokens}
