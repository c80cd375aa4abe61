"""The loss in pieces is the plain loss, in less memory."""

import contextlib
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from isotrain.commands.planning.meter import Meter
from isotrain.models.gpt import GPT
from isotrain.training import blocks, head_loss
from isotrain.training.head_loss import Logits, loss_in_pieces, whole_logits
from tests.models.test_gpt import batch, tiny

KINDS = [Logits(), Logits(classes=40), Logits(scale=0.3), Logits(45, 2.0, 1.5)]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(head_loss, "FEW_LOGITS", 0)
    monkeypatch.setattr(head_loss, "MIN_ROWS", 4)
    monkeypatch.setattr(head_loss, "SLICE", 32)
    head_loss.keeps_whole.cache_clear()


def problem(bias=True):
    torch.manual_seed(0)
    hidden, targets = torch.randn(3, 9, 8, requires_grad=True), torch.randint(40, (3, 9))
    targets[0, :5] = targets[2, -1] = -100
    return nn.Linear(8, 50, bias), hidden, targets


def in_pieces(head, hidden, targets, logits=KINDS[0], compiled=False):
    with loss_in_pieces(head, targets, logits, compiled) as sums:
        assert head(hidden).numel() == 0
    return sums["loss"]


def plain(head, hidden, targets, logits=KINDS[0]):
    x = head(hidden).float()[..., : logits.classes] * logits.scale
    x = logits.cap * torch.tanh(x / logits.cap) if logits.cap else x
    return F.cross_entropy(x.mT, targets, reduction="sum")


def results(loss_of, head, hidden, targets, *options, scale=0.7, dtype=None):
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = loss_of(head, hidden, targets, *options)
    leaves = [x for x in (hidden, *head.parameters()) if x.requires_grad]
    return [loss, *torch.autograd.grad(loss * scale, leaves)]


@pytest.mark.parametrize("logits", KINDS)
@pytest.mark.parametrize("kind", ["bias", "no bias", "frozen", "all masked"])
def test_the_loss_and_its_gradients_are_the_plain_ones(logits, kind):
    head, hidden, targets = problem(bias=kind != "no bias")
    head.requires_grad_(kind != "frozen")
    targets = targets.fill_(-100) if kind == "all masked" else targets
    expected = results(plain, head, hidden, targets, logits)
    torch.testing.assert_close(results(in_pieces, head, hidden, targets, logits), expected)
    with torch.no_grad():
        torch.testing.assert_close(in_pieces(head, hidden, targets, logits), expected[0])


@pytest.mark.parametrize("logits", [KINDS[0], KINDS[3]])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits_it_is_as_near_to_fp32_as_the_plain_loss(dtype, logits):
    given = *problem(), logits
    exact = results(plain, *given)
    ours, theirs = (results(way, *given, dtype=dtype) for way in (in_pieces, plain))
    torch.testing.assert_close(ours[0], theirs[0])
    for mine, other, right in zip(ours[1:], theirs[1:], exact[1:], strict=True):
        assert 0 < (mine - right).norm() < 1.5 * (other - right).norm()


def test_with_bf16_weights_each_piece_adds_one_rounding():
    head, hidden, targets = problem()
    head, hidden = head.bfloat16(), hidden.bfloat16()
    ours = results(in_pieces, head, hidden, targets)
    exact = results(plain, head.float(), hidden.float(), targets)
    for mine, right in zip(ours[1:], exact[1:], strict=True):
        assert mine.dtype == torch.bfloat16
        assert (mine - right).norm() < head_loss.PIECES**0.5 * 2**-9 * right.norm()


def test_fp16_gets_the_loss_scale_before_a_gradient_is_rounded():
    head, hidden, targets = problem()
    head.bias.data[-1] = -17.0  # this class's probability is too small for fp16
    found = results(in_pieces, head, hidden, targets, scale=2.0**12, dtype=torch.float16)
    exact = results(plain, head, hidden, targets, scale=2.0**12)
    assert found[-1][-1] == pytest.approx(float(exact[-1][-1]), rel=0.05)
    too_high = results(in_pieces, head, hidden, targets, scale=2.0**20, dtype=torch.float16)
    assert not too_high[2].isfinite().all()  # which is how the scale comes down


def test_a_second_backward_pass_and_second_derivatives():
    head, hidden, targets = problem()

    def derivatives(loss_of):
        loss = 0.5 * loss_of(head, hidden, targets, KINDS[3])
        twice = [torch.autograd.grad(loss, head.weight, retain_graph=True) for _ in range(2)]
        [slope] = torch.autograd.grad(loss, hidden, create_graph=True)
        return twice, torch.autograd.grad(slope.square().sum(), [hidden, *head.parameters()])

    torch.testing.assert_close(derivatives(in_pieces), derivatives(plain))


def test_masked_rows_cost_nothing_and_the_others_three_products():
    head, hidden, targets = problem(bias=False)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        in_pieces(head, hidden, targets).backward()
    assert counter.get_total_flops() == 3 * 2 * 21 * 8 * 50


def test_the_gpt_never_holds_the_logits_of_its_micro_batch():
    model, data = tiny(vocab_size=2000, min_vocab_size=2048, tie_embeddings=True), batch(200)
    found = []
    for way in contextlib.nullcontext(), whole_logits():
        with way, Meter() as meter:
            loss = model(data)["loss"]
            found.append([loss, *torch.autograd.grad(loss / 600, list(model.parameters()))])
        found[-1].append(meter.peak / (600 * 2048 * 4))
    assert found[0].pop() < 0.8 < 2 < found[1].pop()
    torch.testing.assert_close(*found)


def test_whoever_changes_or_reads_the_gpts_logits_gets_them_whole(caplog):
    class Tempered(GPT):
        def logits(self, tokens):
            return super().logits(tokens) / 2

    hooked, replaced, data = tiny(), tiny(), batch()
    hooked.head.register_forward_hook(lambda module, inputs, logits: logits / 2)
    replaced.head = nn.Sequential(replaced.head, nn.Tanh())
    with caplog.at_level(logging.INFO, "isotrain"):
        for model in Tempered(11), hooked, replaced:
            expected = F.cross_entropy(model.logits(data["tokens"]).mT, data["targets"])
            torch.testing.assert_close(model(data)["loss"] / 21, expected)
    assert "has a forward hook" in caplog.text and "is a Sequential" in caplog.text


def test_the_gpt_works_under_torch_func():
    model, data = tiny(), batch()
    model(data)["loss"].backward()
    gradient = torch.func.grad(lambda w: torch.func.functional_call(model, w, (data,))["loss"])
    weights = {"head.weight": model.head.weight.detach()}
    torch.testing.assert_close(gradient(weights)["head.weight"], model.head.weight.grad)


def test_trainer_compile_reaches_the_loss(monkeypatch):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(head_loss._fusible_softmax, backend=record, fullgraph=True)
    monkeypatch.setattr(head_loss, "_compiled_softmax", lambda: compiled)
    monkeypatch.setattr(torch, "compile", lambda forward, **_: forward)
    model, plain_model, data = tiny(), tiny(), batch(6)
    blocks.transform(model, None, recompute=False, compile=True)
    for one in model, plain_model:
        one(data)["loss"].backward()
    torch.testing.assert_close(model.head.weight.grad, plain_model.head.weight.grad)
    for length in 9, 14, 25:
        model(batch(length))
    # One for the first size and one for any, whose width is still fixed. A lone row has its own.
    shapes = [
        next(n for n in g.graph.nodes if "piece" in n.name).meta["example_value"].shape
        for g in graphs
    ]
    assert len(graphs) <= 3 and all(type(shape[1]) is int for shape in shapes)


@pytest.mark.parametrize("logits", KINDS)
@pytest.mark.parametrize("dtype", [None, torch.float16])  # fp16 gets the upstream gradient
def test_the_fusible_softmax_is_the_same_function(monkeypatch, logits, dtype):
    monkeypatch.setattr(head_loss, "_compiled_softmax", lambda: head_loss._fusible_softmax)
    found = [results(in_pieces, *problem(), logits, c, dtype=dtype) for c in (True, False)]
    torch.testing.assert_close(*found)


def test_off_the_cpu_it_reads_no_value_and_makes_few_products():
    """The meta device has no values, so whatever would wait for a GPU fails there."""
    head, hidden, targets = problem(bias=False)
    there = targets.to("meta")
    there.on_host = targets
    kept, products = head_loss.kept_rows(there), []
    task = head_loss._Problem(there.flatten(), kept, KINDS[1], torch.bfloat16, compiled=True)

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            products.append("mm" in func.name())
            return func(*args, **kwargs or {})

    given = hidden.flatten(0, 1).to("meta"), head.weight.to("meta"), None
    with pytest.MonkeyPatch.context() as patch, torch.no_grad(), Counter():
        patch.setattr(head_loss, "_compiled_softmax", lambda: head_loss._fusible_softmax)
        patch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
        head_loss._in_pieces(*given, task, (True, True, False))
    assert len(kept) == 21 and sum(products) == 3 * head_loss.FEW_PIECES

    there.fill_(-100)  # the host's copy is now out of date
    assert head_loss.on_host(there) is there


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_inductor_gives_the_same(dtype):
    for logits in KINDS[0], KINDS[3]:
        found = [results(in_pieces, *problem(), logits, c, dtype=dtype) for c in (True, False)]
        torch.testing.assert_close(*found)
