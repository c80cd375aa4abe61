"""The Hugging Face wrapper's loss in pieces, and its balancing loss, beside transformers' own."""

import logging

import pytest
import torch
import torch.nn.functional as F

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")

from isotrain.training.contract import hook  # noqa: E402
from isotrain.training.head_loss import whole_logits  # noqa: E402
from tests.models.test_head_loss import small_pieces  # noqa: E402, F401
from tests.models.test_hf import LORA, OPEN_LM, TOKENS, causal  # noqa: E402
from tests.models.tiny import save  # noqa: E402

LENGTHS = torch.tensor([[10], [4], [7]])
REAL = torch.arange(10) < LENGTHS
BATCH = {"tokens": TOKENS, "targets": TOKENS.roll(1).where(REAL & (torch.arange(10) > 1), -100)}


@pytest.fixture(autouse=True)
def notes(caplog):
    with caplog.at_level(logging.INFO, "isotrain"):
        yield


def with_gradients(loss, model):
    return loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


def logits_made(model):
    """The loss, and the number of logits that the network returned for it."""
    sizes = []
    with model.network.register_forward_hook(lambda _, __, out: sizes.append(out.logits.numel())):
        return model(BATCH)["loss"], sum(sizes)


@pytest.mark.parametrize(
    ("kind", "lora"), [("gpt2", None), ("gemma2", None), ("cohere", None), ("phi", LORA)]
)
def test_pieces_give_the_loss_and_the_gradients_of_the_networks_own_logits(tmp_path, kind, lora):
    model = causal(save(tmp_path, kind), lora=lora)
    loss, made = logits_made(model)
    logits = model.network(input_ids=TOKENS).logits
    expected = F.cross_entropy(logits.mT, BATCH["targets"])
    assert made == 0
    torch.testing.assert_close(with_gradients(loss / 15, model), with_gradients(expected, model))


def test_other_logits_and_other_heads_are_kept_whole_with_a_note(tmp_path, monkeypatch, caplog):
    def clamped(self, plain=transformers.LlamaForCausalLM.forward, **inputs):
        output = plain(self, **inputs)
        output.logits = output.logits.clamp(min=-0.1)
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", clamped)
    odd, adapted = causal(save(tmp_path / "a", "llama")), causal(save(tmp_path / "b", "phi"))
    import peft

    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["lm_head"]), adapted.network)
    for model in odd, adapted:
        loss, made = logits_made(model)
        with whole_logits():
            assert made > 0 and loss == model(BATCH)["loss"]
    assert "llama does more to them" in caplog.text and "not a plain Linear" in caplog.text


def test_the_balancing_loss_is_transformers_own_on_the_whole_batch(tmp_path, caplog):
    name = save(tmp_path, "mixtral", router_aux_loss_coef=0.5, num_local_experts=4)
    model, reference = causal(name, balancing_loss=True), OPEN_LM(name)
    # Each sample is a micro-batch, the second with some padding and the third with none.
    parts = [
        model({key: rows[[row], :width] for key, rows in BATCH.items()})
        for row, width in enumerate([10, 6, 7])
    ]
    joined = {key: torch.cat([p[key] for p in parts]) for key in parts[0] if key != "loss"}
    ours = hook(model, "batch_loss")(joined)["loss_balance"]
    theirs = 0.5 * reference(TOKENS, REAL.long(), output_router_logits=True).aux_loss
    routers = [[p for n, p in m.named_parameters() if ".gate." in n] for m in (model, reference)]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*map(torch.autograd.grad, (ours, theirs), routers))
    assert "over the whole batch" in caplog.text


def test_a_loss_of_another_form_follows_the_micro_batch_and_says_so(tmp_path, caplog):
    name = save(tmp_path, "doge", router_aux_loss_coef=0.5)
    model = causal(name, balancing_loss=True)
    theirs = 0.5 * OPEN_LM(name)(TOKENS, REAL.long(), output_router_logits=True).aux_loss
    torch.testing.assert_close(model(BATCH)["loss_balance"] / len(TOKENS), theirs)
    assert model.couples_samples and hook(model, "batch_loss") is None
    assert "micro_batch_size is part of this experiment" in caplog.text


@pytest.mark.parametrize(
    ("kind", "options", "note"),
    [
        ("mixtral", {}, "model.balancing_loss is false"),
        ("glm4_moe", {"balancing_loss": True}, "transformers gives it none"),
        ("llama", {"balancing_loss": True}, None),
    ],
)
def test_without_a_balancing_loss_there_is_no_extra_pass(tmp_path, caplog, kind, options, note):
    model = causal(save(tmp_path, kind), **options)
    assert list(model(BATCH)) == ["loss"] and hook(model, "batch_loss") is None
    assert note in caplog.text if note else "balancing" not in caplog.text
