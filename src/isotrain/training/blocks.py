"""Activation checkpointing and compilation, block by block.

Each replaces a block's `forward`, so parameters keep their names and a strategy's hooks stay
outside of what is recomputed or traced.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from isotrain.errors import UserError
from isotrain.training import buffers
from isotrain.zero import find_blocks
from isotrain.zero.torch_internals import tree_leaves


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
            block.forward = _compiled(block.forward, model)
        if recompute:
            contexts = functools.partial(_contexts, block)
            block.forward = functools.partial(
                checkpoint, block.forward, use_reentrant=False, context_fn=contexts
            )


def _compiled(forward: Callable[..., Any], model: nn.Module) -> Callable[..., Any]:
    """Dynamo keeps eight graphs, and after a second shape it would use a slower one for all.

    So the first training batch's shapes get a graph of their own, and evaluation gets none.
    """
    options: Any = {"fallback_random": True}  # or dropout masks differ from eager mode's
    static, dynamic = (torch.compile(forward, dynamic=d, options=options) for d in (False, True))
    usual: list[Any] = []

    def choose(*args: Any, **kwargs: Any) -> Any:
        if not model.training:
            return forward(*args, **kwargs)
        shapes = [leaf.shape for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        if not usual and torch.is_grad_enabled():
            usual.append(shapes)
        return (static if [shapes] == usual else dynamic)(*args, **kwargs)

    return choose


def _contexts(block: nn.Module) -> tuple[AbstractContextManager, AbstractContextManager]:
    """Each later pass starts from the buffers that the first found, and leaves no trace in them."""
    return nullcontext(), buffers.on_copies(block)
