"""Activation checkpointing and compilation, block by block.

Each replaces a block's `forward`, so parameters keep their names and a strategy's hooks stay
outside of what is recomputed or traced.
"""

import functools
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from isotrain.errors import UserError
from isotrain.training import buffers
from isotrain.zero import find_blocks


def transform(model: nn.Module, names: list[str] | None, recompute: bool, compile: bool) -> None:
    if not (recompute or compile):
        return
    blocks = list(find_blocks(model, names).values())
    if recompute and not blocks:
        raise UserError(
            "trainer.activation_checkpointing found no blocks, as the model has no ModuleList. "
            "Name them in sharding.blocks."
        )
    for module in model.modules() if compile else ():
        if hasattr(module, "compile_loss"):  # for `loss_in_pieces`, which lies outside the blocks
            module.compile_loss = True  # type: ignore[assignment]
    for block in blocks or [model]:
        vars(block).setdefault("plain_forward", block.forward)  # for `wants_pieces`
        if compile:
            # Otherwise Inductor draws other dropout masks than eager mode.
            block.forward = torch.compile(block.forward, options={"fallback_random": True})
        if recompute:
            contexts = functools.partial(_contexts, block)
            block.forward = functools.partial(
                checkpoint, block.forward, use_reentrant=False, context_fn=contexts
            )


def _contexts(block: nn.Module) -> tuple[AbstractContextManager, AbstractContextManager]:
    """Each later pass starts from the buffers that the first found, and leaves no trace in them."""
    return nullcontext(), buffers.on_copies(block)
