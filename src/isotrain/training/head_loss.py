"""A language model's output layer and its cross-entropy, a piece of the rows at a time.

With GPT-2's vocabulary, 8 x 512 tokens have 785 MiB of logits, and the plain loss holds three such
tensors. Here each piece's gradients are made while its logits exist, and masked rows are left out.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.zero.torch_internals import forward_hooks, in_function_transform, version

log = logging.getLogger(__name__)

MASKED = -100  # a target that does not count
PIECES = 8  # at most. Each one adds to the whole gradient of the weight, so more are slower.
FEW_PIECES = 2  # on a GPU, if compiled and in 16 bits: a piece then needs no copy in fp32
MIN_ROWS = 512  # in a piece
SLICE = 8192  # rows of the weight's gradient that are converted at a time, on a CPU
FEW_LOGITS = 2**22  # up to this many are computed whole
_SHARDING = ("isotrain.zero.", "isotrain.sharding.", "torch.distributed.")
_WHOLE = ContextVar("whole", default=False)


class Logits(NamedTuple):
    """What a model does to its head's output `x`: `cap * tanh(scale * x / cap)[..., :classes]`."""

    classes: int | None = None
    scale: float = 1.0
    cap: float | None = None

    def of(self, x: Tensor) -> Tensor:
        x = x[..., : self.classes] * self.scale
        return x if self.cap is None else self.cap * torch.tanh(x / self.cap)


@contextlib.contextmanager
def whole_logits() -> Iterator[None]:
    """Compute every loss the plain way."""
    token = _WHOLE.set(True)
    try:
        yield
    finally:
        _WHOLE.reset(token)


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """The plain way."""
    return F.cross_entropy(logits.float().flatten(0, -2), targets.flatten(), reduction="sum")


def wants_pieces(head: Any, targets: Tensor) -> bool:
    """Whether there are many logits, and `loss_in_pieces` can stand in for this head."""
    if torch.compiler.is_compiling() or in_function_transform() or _WHOLE.get():
        return False
    if targets.numel() * getattr(head, "out_features", math.inf) <= FEW_LOGITS:
        return False
    # If the head is one of sharding.blocks, its `forward` is wrapped, and a strategy hooks it.
    forward = None if head is None else vars(head).get("plain_forward", head.forward)
    if getattr(forward, "__func__", None) is not nn.Linear.forward:
        return keeps_whole(f"its output layer is a {type(head).__name__}, not a plain Linear")
    homes = (getattr(hook, "func", hook).__module__ for hook in forward_hooks(head)[1].values())
    if not all(str(home).startswith(_SHARDING) for home in homes):
        return keeps_whole("its output layer has a forward hook")
    return True


@functools.cache
def keeps_whole(reason: str) -> bool:
    """Say why, once. Returns False."""
    log.info(f"The model holds all the logits of a micro-batch, as {reason}.")
    return False


def on_host(targets: Tensor) -> Tensor:
    """The copy that the batch was moved from, which can be read without waiting for the device."""
    is_unchanged = not targets.is_inference() and version(targets) == 0
    return getattr(targets, "on_host", targets) if is_unchanged else targets


def kept_rows(targets: Tensor) -> Tensor:
    """The indices of the flattened targets that count, on their device."""
    kept = (on_host(targets).flatten() != MASKED).nonzero()[:, 0]
    if targets.is_cuda and kept.is_cpu:
        return kept.pin_memory().to(targets.device, non_blocking=True)
    return kept.to(targets.device)


@contextlib.contextmanager
def replacing_forward(module: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    earlier = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update({"forward": earlier} if earlier else {})


@contextlib.contextmanager
def loss_as_head(
    head: nn.Linear, loss_of: Callable[[Tensor], Tensor], samples: int
) -> Iterator[dict[str, Tensor]]:
    """The loss is computed in the head's own call, where every strategy has its weight at hand."""
    result = {}

    def take(module: nn.Module, inputs: Any, loss: Tensor) -> Tensor:
        result["loss"] = loss  # after a strategy's hooks, which watch for its backward pass
        return loss.new_empty(samples, 0, head.out_features)

    with replacing_forward(head, loss_of), head.register_forward_hook(take):
        yield result


def loss_in_pieces(
    head: nn.Linear, targets: Tensor, logits: Logits, compiled: bool = False
) -> contextlib.AbstractContextManager[dict[str, Tensor]]:
    """Run the model in this. Its head puts the summed `loss` in the dict, and gives no logits."""

    def forward(hidden: Tensor) -> Tensor:
        device, rows = hidden.device.type, hidden.flatten(0, -2)
        dtype = (
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else rows.dtype
        )
        # An fp16 gradient underflows without the loss scale, which only the backward pass knows.
        early = torch.is_grad_enabled() and dtype != torch.float16
        problem = _Problem(targets.flatten(), kept_rows(targets), logits, dtype, compiled)
        return _Loss.apply(rows, head.weight, head.bias, problem, early)

    return loss_as_head(head, forward, len(targets))


class _Problem(NamedTuple):
    targets: Tensor
    kept: Tensor
    logits: Logits
    dtype: torch.dtype  # of the matrix products
    compiled: bool


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, problem: _Problem, early: bool
    ) -> Tensor:
        wanted = ctx.needs_input_grad[:3] if early else (False,) * 3
        loss, gradients = _in_pieces(hidden, weight, bias, problem, wanted)
        ctx.save_for_backward(hidden, weight, bias)
        ctx.problem, ctx.gradients = problem, gradients if early else None
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # They are scaled in place, so a second backward pass makes its own.
        gradients, ctx.gradients = ctx.gradients, None
        inputs, problem, wanted = ctx.saved_tensors, ctx.problem, ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():  # create_graph=True: second derivatives need the plain graph
            cast: list[Any] = [x if x is None else x.to(problem.dtype) for x in inputs]
            whole = F.linear(*cast)
            loss = summed_loss(problem.logits.of(whole.float()), problem.targets)
            needed = [x for x, wants in zip(inputs, wanted, strict=True) if wants]
            found = iter(torch.autograd.grad(loss, needed, upstream, create_graph=True))
            gradients = [next(found) if wants else None for wants in wanted]
        elif gradients is None:
            gradients = _in_pieces(inputs[0], inputs[1], inputs[2], problem, wanted, upstream)[1]
        else:
            gradients = [g if g is None else _scale(g, upstream) for g in gradients]
        return *gradients, None, None


def _scale(gradient: Tensor, factor: Tensor) -> Tensor:
    """In place. On a GPU, `mul_` would first round the factor to a 16-bit gradient's dtype."""
    if gradient.itemsize > 2:
        return gradient.mul_(factor)
    for part in gradient.split(SLICE):
        part.copy_(part.float() * factor)
    return gradient


def _in_pieces(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    problem: _Problem,
    wanted: tuple[bool, ...],
    upstream: Tensor | None = None,
) -> tuple[Tensor, list[Any]]:
    """The summed loss, and the `wanted` gradients of hidden, weight and bias."""
    targets, kept, logits, dtype, compiled = problem
    compiled = compiled and any(wanted)  # evaluation would use up graphs
    few = compiled and dtype.itemsize == 2 and not hidden.is_cpu
    size = max(MIN_ROWS, math.ceil(len(targets) / (FEW_PIECES if few else PIECES)))
    step = SLICE if hidden.is_cpu else len(weight)
    sums = torch.promote_types(weight.dtype, torch.float32)
    # The weight's gradient is too large for an fp32 copy, and takes at most PIECES roundings.
    d_hidden = torch.zeros_like(hidden, dtype=sums) if wanted[0] else None
    d_weight = torch.zeros_like(weight) if wanted[1] else None
    d_bias = weight.new_zeros(len(weight), dtype=sums) if wanted[2] else None
    softmax = _compiled_softmax() if compiled else _softmax
    weight, loss = weight.to(dtype), hidden.new_zeros((), dtype=torch.float32)
    buffer = weight.new_empty(min(size, len(targets)) * len(weight))
    with torch.autocast(hidden.device.type, enabled=False):
        for rows in kept.split(size) if len(kept) else ():
            # Detached, or torch.compile would specialise on the size of the whole buffer.
            x, piece = hidden[rows].to(dtype), _matrix(buffer, len(rows), len(weight)).detach()
            if bias is None:
                torch.mm(x, weight.T, out=piece)
            else:
                torch.addmm(bias.to(dtype), x, weight.T, out=piece)
            loss += softmax(piece, targets[rows, None], logits, any(wanted), upstream).sum()
            if d_hidden is not None:
                d_hidden[rows] = (piece @ weight).to(d_hidden.dtype)
            if d_weight is not None and d_weight.dtype == dtype:
                d_weight.addmm_(piece.T, x)
            elif d_weight is not None:
                for part, columns in zip(d_weight.split(step), piece.split(step, 1), strict=True):
                    part += columns.T @ x
            if d_bias is not None:
                d_bias += piece.sum(0, dtype=d_bias.dtype)
    return loss, [d_hidden, d_weight, d_bias]


def _matrix(buffer: Tensor, rows: int, columns: int) -> Tensor:
    flat = buffer[: rows * columns]
    # A CPU's fp32 products are 5 to 9% faster with the long axis first.
    by_column = buffer.is_cpu and buffer.dtype == torch.float32
    return flat.view(columns, rows).T if by_column else flat.view(rows, columns)


def _softmax(
    piece: Tensor, targets: Tensor, logits: Logits, differentiate: bool, upstream: Tensor | None
) -> Tensor:
    """Each row's loss. With `differentiate`, the head's output becomes its own gradient."""
    x = piece[:, : logits.classes].float()  # no copy in fp32
    factor: Any = logits.scale if upstream is None else logits.scale * upstream
    if logits.cap is not None:
        factor = x.mul_(logits.scale / logits.cap).tanh_().square().neg_().add_(1).mul_(factor)
        x.mul_(logits.cap)
    elif logits.scale != 1:
        x.mul_(logits.scale)
    right = x.sub_(x.amax(1, keepdim=True)).gather(1, targets)
    total = x.exp_().sum(1, keepdim=True)
    if differentiate:
        x.div_(total).scatter_add_(1, targets, torch.full_like(total, -1))
        if torch.is_tensor(factor) or factor != 1:
            x.mul_(factor)
        if piece.dtype != x.dtype:
            piece[:, : x.size(1)] = x
        piece[:, x.size(1) :] = 0
    return total.log() - right


def _fusible_softmax(
    piece: Tensor, targets: Tensor, logits: Logits, differentiate: bool, upstream: Tensor | None
) -> Tensor:
    """`_softmax` as one kernel with vector loads. A slice, a gather or a scatter would split it."""
    columns = torch.arange(piece.size(1), device=piece.device)
    x = logits._replace(classes=None).of(piece.float())
    slope: Any = logits.scale if logits.cap is None else logits.scale * (1 - (x / logits.cap) ** 2)
    x = x.masked_fill(columns >= (logits.classes or len(columns)), -math.inf)
    top, is_target = x.amax(1, keepdim=True), columns == targets
    total = (x - top).exp().sum(1, keepdim=True)
    losses = total.log() - (x - top).where(is_target, 0).sum(1, keepdim=True)
    if differentiate:
        gradient = ((x - top).exp() / total - is_target.float()) * slope
        piece.copy_(gradient if upstream is None else gradient * upstream)
    return losses


@functools.cache
def _compiled_softmax() -> Callable[..., Tensor]:
    # The rows become dynamic when they first vary. The width must not, or loads turn scalar.
    return torch.compile(_fusible_softmax)
