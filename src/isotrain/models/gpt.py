"""A small modern GPT: rotary positions, RMSNorm, normalised queries and keys, squared ReLU."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.errors import UserError
from isotrain.training.head_loss import MASKED, Logits, loss_in_pieces, summed_loss, wants_pieces


def rotary(length: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The tables for `rotate`. Made on each pass, so that the model has no longest sequence."""
    frequencies = 10_000 ** (-torch.arange(0, size, 2, device=device) / size)
    angles = torch.arange(length, device=device)[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn features i and i + size / 2 of [batch, length, heads, size] by their angle."""
    return (x * cos + x.roll(x.size(-1) // 2, -1) * sin).to(x.dtype)


def packed_mask(position_ids: Tensor) -> Tensor:
    """Causal attention within each packed sample, which begins where the position is 0."""
    sample = (position_ids == 0).cumsum(1)
    return (sample[:, :, None] == sample[:, None, :]).tril()[:, None]


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # Under autocast x may be 16-bit, and the fused kernel wants a weight of the same type.
        # CUDA's autocast would return fp32, though the kernel computes in fp32 as it is.
        with torch.autocast("cuda", enabled=False):
            return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), eps=1e-6)


class Output(nn.Linear):
    """A layer that writes to the residual stream or the logits, and so starts small."""


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        # Three matrices and not one, because Muon orthogonalises each by itself.
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.query_norm = Norm(width // heads)
        self.key_norm = Norm(width // heads)
        self.out = Output(width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None = None) -> Tensor:
        by_head = (self.heads, -1)
        query = rotate(self.query_norm(self.query(x).unflatten(-1, by_head)), cos, sin)
        key = rotate(self.key_norm(self.key(x).unflatten(-1, by_head)), cos, sin)
        value = self.value(x).unflatten(-1, by_head)
        mixed = F.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            attn_mask=mask,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=mask is None,
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = Output(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.up(x))
        return self.down(x * x)  # CUDA's autocast would run square() in fp32


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = Norm(width)
        self.attention = Attention(width, heads, dropout)
        self.mlp_norm = Norm(width)
        self.mlp = MLP(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), cos, sin, mask))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    """A causal language model of about 12 * layers * width**2 parameters, plus its embeddings.

    The embeddings have at least `min_vocab_size` rows, so that a preset has its stated size on
    any data. Rows beyond the data's `vocab_size` are never read or predicted.
    """

    compile_loss = False  # set by trainer.compile

    def __init__(
        self,
        vocab_size: int,
        layers: int = 3,
        heads: int = 4,
        width: int = 96,
        dropout: float = 0.0,
        tie_embeddings: bool = False,
        min_vocab_size: int = 0,
    ) -> None:
        super().__init__()
        sizes = {"vocab_size": vocab_size, "layers": layers, "heads": heads, "width": width}
        for name, size in sizes.items():
            if size < 1:
                raise UserError(f"model.{name} must be at least 1, not {size}.")
        if width % (2 * heads):
            raise UserError(
                f"model.width={width} must be a multiple of twice model.heads={heads}, since each "
                f"head's features rotate in pairs. Try model.width={width + -width % (2 * heads)}."
            )
        if not 0 <= dropout < 1:
            raise UserError(f"model.dropout must be at least 0 and below 1, not {dropout}.")
        self.vocab_size, self.width, self.head_size = vocab_size, width, width // heads
        rows = max(vocab_size, min_vocab_size)
        self.embedding = nn.Embedding(rows, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = Norm(width)
        self.head = (nn.Linear if tie_embeddings else Output)(width, rows, bias=False)
        if tie_embeddings:
            self.head.weight = self.embedding.weight
        self.apply(self.init_weights)

    def init_weights(self, module: nn.Module) -> None:
        """Fill one module's own parameters."""
        std = math.sqrt(0.4 / self.width)  # near GPT-2's 0.02 at GPT-2's width
        if isinstance(module, Output):
            nn.init.normal_(module.weight, std=std / math.sqrt(2 * len(self.blocks)))
        elif isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=std)
        elif isinstance(module, Norm):
            nn.init.ones_(module.weight)

    def logits(self, tokens: Tensor, position_ids: Tensor | None = None) -> Tensor:
        """Scores for the token after each position: [batch, length, vocab_size]."""
        x = self.embedding(tokens)
        cos, sin = rotary(tokens.size(1), self.head_size, x.device)
        tables: tuple[Tensor, ...] = (cos, sin)
        if position_ids is not None:
            tables = (cos[position_ids], sin[position_ids], packed_mask(position_ids))
        for block in self.blocks:
            x = block(x, *tables)
        return self.head(self.norm(x))[..., : self.vocab_size]

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = [batch[name] for name in ("tokens", "position_ids") if name in batch]
        targets = batch["targets"]
        # A subclass with `logits` of its own may change them in any way, so it gets them whole.
        if type(self).logits is not GPT.logits or not wants_pieces(self.head, targets):
            return {"loss": summed_loss(self.logits(*inputs), targets)}
        with loss_in_pieces(self.head, targets, Logits(self.vocab_size), self.compile_loss) as sums:
            self.logits(*inputs)
        return sums

    def counts(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        if batch["tokens"].ndim == 3:
            raise UserError("Preferences need model=hf_dpo.")
        return {"loss": (batch["targets"] != MASKED).sum()}

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward. As is usual for utilisation, masked attention counts too."""
        block = 12 * self.width**2 + 2 * seq_len * self.width
        return 6 * (len(self.blocks) * block + self.width * self.head.out_features)
