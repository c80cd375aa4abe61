import math

import pytest
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from isotrain.errors import UserError
from isotrain.models.gpt import GPT
from tests.harness import ROOT


def tiny(**options):
    torch.manual_seed(0)
    return GPT(**{"vocab_size": 11, "layers": 2, "heads": 2, "width": 16, **options})


def batch(length=7):
    tokens = torch.randint(11, (3, length + 1), generator=torch.Generator().manual_seed(1))
    return {"tokens": tokens[:, :-1], "targets": tokens[:, 1:].clone()}


def textbook_logits(weights, tokens, layers, heads):
    """The same network for one sequence, with complex rotations and an explicit causal mask."""

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def turn(x):
        pairs = torch.complex(*x.chunk(2, -1))
        speeds = 10_000 ** -(torch.arange(pairs.size(-1)) / pairs.size(-1))
        pairs = pairs * torch.exp(1j * torch.arange(len(x))[:, None, None] * speeds)
        return torch.cat([pairs.real, pairs.imag], -1)

    x = weights["embedding.weight"][tokens]
    future = torch.full((len(x), len(x)), -math.inf).triu(1)
    for block in (f"blocks.{index}" for index in range(layers)):
        h, at = norm(x, f"{block}.attention_norm"), f"{block}.attention"
        q, k, v = (
            linear(h, f"{at}.{n}").view(len(x), heads, -1) for n in ("query", "key", "value")
        )
        q, k = turn(norm(q, f"{at}.query_norm")), turn(norm(k, f"{at}.key_norm"))
        scores = torch.einsum("ihd,jhd->hij", q, k) / math.sqrt(q.size(-1)) + future
        x = x + linear(torch.einsum("hij,jhd->ihd", scores.softmax(-1), v).flatten(1), f"{at}.out")
        h = linear(norm(x, f"{block}.mlp_norm"), f"{block}.mlp.up")
        x = x + linear(h.relu() ** 2, f"{block}.mlp.down")
    return linear(norm(x, "norm"), "head")


def test_logits_match_the_textbook():
    model, tokens = tiny(), batch()["tokens"]
    for parameter in model.parameters():
        parameter.data.normal_(std=0.5)
    expected = torch.stack([textbook_logits(model.state_dict(), row, 2, 2) for row in tokens])
    torch.testing.assert_close(model.logits(tokens), expected)


def test_loss_is_a_sum_over_the_targets_that_count():
    model, data = tiny(), batch()
    data["targets"][0, 2:] = -100
    kept = data["targets"] >= 0
    mean = F.cross_entropy(model.logits(data["tokens"])[kept], data["targets"][kept])
    assert model.counts(data)["loss"] == 16
    torch.testing.assert_close(model(data)["loss"], 16 * mean)


@pytest.mark.parametrize("tied", [False, True])
def test_init_weights_fills_everything_and_all_of_it_gets_a_gradient(tied):
    model = tiny(tie_embeddings=tied)
    for parameter in model.parameters():
        parameter.data.fill_(math.nan)
    model.apply(model.init_weights)
    model(batch())["loss"].backward()
    assert (model.head.weight is model.embedding.weight) == tied
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


def test_spare_rows_are_never_predicted():
    model = tiny(min_vocab_size=64)
    assert model.embedding.weight.shape == model.head.weight.shape == (64, 16)
    assert model.logits(batch()["tokens"]).shape == (3, 7, 11)
    assert tiny(min_vocab_size=4).head.weight.shape == (11, 16)


@pytest.mark.filterwarnings("error")
def test_low_precision_gives_a_near_loss_in_fp32():
    data = batch(300)  # bf16 cannot count positions this far
    exact = tiny()(data)["loss"]
    with torch.autocast("cpu", torch.bfloat16):
        mixed = tiny()(data)["loss"]
    for loss in (mixed, tiny().bfloat16()(data)["loss"]):
        torch.testing.assert_close(loss, exact, rtol=2e-3, atol=0)


def test_queries_and_keys_stay_in_16_bits_under_cudas_autocast(monkeypatch):
    def as_on_cuda(x, shape, weight, eps, plain=F.rms_norm):
        if torch.is_autocast_enabled("cuda"):
            x, weight = x.float(), weight.float()
        return plain(x, shape, weight, eps)

    monkeypatch.setattr(F, "rms_norm", as_on_cuda)
    norm = tiny().blocks[0].attention.query_norm
    torch.set_autocast_enabled("cuda", True)
    try:
        assert norm(torch.ones(8, dtype=torch.bfloat16)).dtype == torch.bfloat16
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_dropout_acts_only_in_training():
    model, plain = tiny(dropout=0.5), tiny()(batch())["loss"]
    assert model(batch())["loss"] != plain
    assert model.eval()(batch())["loss"] == plain


def test_flops_match_torchs_count():
    model = tiny(min_vocab_size=32)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(batch())["loss"].backward()
    assert counter.get_total_flops() == 3 * 7 * model.flops_per_token(7)


@pytest.mark.parametrize("path", sorted(ROOT.glob("conf/model/gpt_*.yaml")), ids=lambda p: p.stem)
def test_presets_have_the_size_in_their_name(path):
    options = {key: value for key, value in OmegaConf.load(path).items() if key != "_target_"}
    with torch.device("meta"):
        size = sum(p.numel() for p in GPT(vocab_size=256, **options).parameters())
    stated, unit = int(path.stem[4:-1]), {"m": 1e6, "b": 1e9}[path.stem[-1]]
    assert size / unit == pytest.approx(stated, rel=0.01, abs=0.25)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 0}, "model.layers must be at least 1"),
        ({"heads": 0}, "model.heads must be at least 1"),
        ({"heads": 3}, "Try model.width=18"),
        ({"heads": 16}, "Try model.width=32"),
        ({"dropout": 1.0}, "model.dropout"),
    ],
)
def test_bad_sizes(options, message):
    with pytest.raises(UserError, match=message):
        tiny(**options)
