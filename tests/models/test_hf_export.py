"""What LoRA and QLoRA train, and that plain transformers and peft get all of it."""

import json

import pytest
import torch
from safetensors.torch import load_file

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from isotrain.commands.export import _writer  # noqa: E402
from isotrain.data.tokenizers import HuggingFace  # noqa: E402
from isotrain.errors import UserError  # noqa: E402
from isotrain.training.head_loss import whole_logits  # noqa: E402
from tests.harness import needs_package  # noqa: E402
from tests.models.test_head_loss import small_pieces  # noqa: E402, F401
from tests.models.test_hf import LORA, OPEN_LM, TOKENS, causal, rewrite  # noqa: E402
from tests.models.tiny import BEGIN, DONE, VOCAB, save  # noqa: E402


def tokenizer_of(name, new_tokens=()):
    """The arguments that a run on chats gives its model."""
    tokenizer = HuggingFace(name, new=new_tokens)
    tokenizer.for_chats = True
    return {"tokenizer": tokenizer, "vocab_size": tokenizer.vocab_size, "new_tokens": new_tokens}


def nudge(model, by=0.1):
    """As training would."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter), alpha=by)
    return model


def assert_export_equals_run(model, base, folder, tokens=TOKENS):
    expected = model.logits(tokens)
    model.export(folder, None)
    torch.testing.assert_close(OPEN_LM(folder)(tokens).logits, expected)
    adapted = peft.PeftModel.from_pretrained(base, folder / "adapter")
    torch.testing.assert_close(adapted(tokens).logits, expected)
    return [
        key for key in load_file(folder / "adapter/adapter_model.safetensors") if "lora" not in key
    ]


@pytest.mark.parametrize("thawed", ["nothing", "embed_tokens", "1.post_attention", "0.mlp.up_proj"])
def test_the_adapter_holds_every_trained_weight_and_no_other(tmp_path, thawed):
    name = save(tmp_path / "base", "llama")
    model = causal(name, lora=LORA)
    for key, parameter in model.named_parameters():
        parameter.requires_grad |= thawed in key
    whole = assert_export_equals_run(nudge(model), OPEN_LM(name), tmp_path / "export")
    assert [thawed in key for key in whole] == [True] * (thawed != "nothing")


@pytest.mark.parametrize("kind", ["gemma2", "phi"])  # tied and scaled; untied, with a bias
def test_new_tokens_start_at_the_mean_and_only_their_rows_train(tmp_path, kind):
    name = save(tmp_path / "base", kind, tokenizer=True)
    model, base = causal(name, lora=LORA, **tokenizer_of(name, ["<a>", "<b>"])), OPEN_LM(name)
    old = base.get_output_embeddings().weight.clone()
    torch.testing.assert_close(model.network.get_output_embeddings().weight[-1], old.mean(0))
    torch.testing.assert_close(model.logits(TOKENS)[..., :VOCAB], base(TOKENS).logits)

    tokens = TOKENS.index_fill(1, torch.tensor([2]), VOCAB).index_fill(
        1, torch.tensor([5]), VOCAB + 1
    )
    batch, rows = (
        {"tokens": tokens, "targets": tokens.roll(-1, 1)},
        [*model.token_rows.parameters()],
    )
    in_pieces = torch.autograd.grad(model(batch)["loss"], rows)
    with whole_logits():
        torch.testing.assert_close(torch.autograd.grad(model(batch)["loss"], rows), in_pieces)
    assert all(gradient.any(1).all() for gradient in in_pieces)

    generated = nudge(model).network.generate(
        tokens[:1], max_new_tokens=1, output_logits=True, return_dict_in_generate=True
    )
    torch.testing.assert_close(generated.logits[0], model.logits(tokens[:1])[:, -1])
    base.resize_token_embeddings(VOCAB + 2, mean_resizing=False)
    assert_export_equals_run(model, base, tmp_path / "export", tokens)
    assert torch.equal(OPEN_LM(tmp_path / "export").get_output_embeddings().weight[:VOCAB], old)


def test_chat_tokens_train_only_if_the_base_never_learnt_them(tmp_path):
    name = save(tmp_path, "gpt_neox", tokenizer=True)
    assert causal(name, lora=LORA, **tokenizer_of(name)).token_rows is None

    def forget(tensors):
        head, embedding = (
            tensors[key] for key in sorted(tensors) if "embed" in key or "head" in key
        )
        head[DONE], embedding[BEGIN] = head[9] + 1e-4, 1e-20
        return tensors

    rewrite(name, forget)
    assert causal(name, lora=LORA, **tokenizer_of(name)).token_rows.ids.tolist() == [BEGIN, DONE]
    assert causal(name, lora=LORA, train_chat_tokens=False, **tokenizer_of(name)).token_rows is None


def test_a_token_beyond_the_embeddings_may_pad_but_not_be_used(tmp_path):
    name = save(tmp_path, "llama", tokenizer=True)
    larger = transformers.AutoTokenizer.from_pretrained(name)
    larger.add_special_tokens({"pad_token": "<beyond>"})
    larger.save_pretrained(name)
    model, real = causal(name, **tokenizer_of(name)), torch.arange(10) < 7
    padded = {"tokens": TOKENS.where(real, VOCAB), "targets": TOKENS.where(real, -100)}
    assert model.counts(padded) == {"loss": 21}
    torch.testing.assert_close(model(padded), model({k: v[:, :7] for k, v in padded.items()}))
    with pytest.raises(UserError, match=f"token {VOCAB}.*model.new_tokens"):
        model.counts(padded | {"targets": padded["tokens"]})


def test_the_export_stops_at_the_token_that_ends_a_turn(tmp_path):
    name = save(tmp_path, "llama", tokenizer=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 5, "top_k": 3}))
    causal(name).export(tmp_path / "export", tokenizer_of(name)["tokenizer"])
    settings = OPEN_LM(tmp_path / "export").generation_config
    assert (settings.eos_token_id, settings.top_k) == ([5, DONE, 2], 3)


@pytest.mark.parametrize(("asked", "dtype"), [(None, torch.bfloat16), (torch.float32,) * 2])
def test_the_export_has_the_dtype_that_the_model_came_in(tmp_path, asked, dtype):
    OPEN_LM(save(tmp_path / "fp32", "llama")).bfloat16().save_pretrained(tmp_path)
    model = nudge(causal(tmp_path), 1e-2)
    expected = {key: value.to(dtype) for key, value in model.network.state_dict().items()}
    model.export(tmp_path / "export", None, asked)
    torch.testing.assert_close(OPEN_LM(tmp_path / "export").state_dict(), expected, rtol=0, atol=0)


def test_bf16_keeps_a_change_that_is_smaller_than_its_steps(tmp_path):
    OPEN_LM(save(tmp_path / "fp32", "llama", hidden_size=64)).bfloat16().save_pretrained(tmp_path)

    def flat(network):
        return torch.nn.utils.parameters_to_vector(network.parameters()).detach().float()

    model = causal(tmp_path)
    start, trained = flat(model), flat(nudge(model, 2e-5))
    model.export(tmp_path / "export", None)
    exported, change = flat(OPEN_LM(tmp_path / "export")), trained - start
    nearest, ours = (
        (w - start) @ change / (change @ change) for w in (trained.bfloat16(), exported)
    )
    assert nearest < 0.5 and ours == pytest.approx(1, abs=0.1)
    assert ((exported - trained).abs() <= 2**-7 * trained.abs()).all()


@pytest.mark.parametrize("kind", ["ours", "transformers", "peft"])
def test_a_wrapper_exports_the_one_network_that_it_trains(tmp_path, kind):
    name = save(tmp_path / "base", "llama")
    student = causal(name) if kind == "ours" else OPEN_LM(name)
    if kind == "peft":
        student = peft.get_peft_model(student, peft.LoraConfig(**LORA))
        student.get_input_embeddings().requires_grad_()
    wrapper = torch.nn.ModuleDict({"student": student, "teacher": OPEN_LM(name)})
    assert _writer(wrapper) is None
    wrapper.teacher.requires_grad_(False)
    expected = getattr(nudge(student), "network", student)(TOKENS).logits
    _writer(wrapper)(tmp_path / "export", None, dtype=None)
    torch.testing.assert_close(OPEN_LM(tmp_path / "export")(TOKENS).logits, expected)
    if kind == "peft":
        adapted = peft.PeftModel.from_pretrained(OPEN_LM(name), tmp_path / "export/adapter")
        torch.testing.assert_close(adapted(TOKENS).logits, expected)


@needs_package("bitsandbytes")
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_qlora_equals_transformers_with_bitsandbytes(tmp_path, kind):
    sizes = {"n_embd": 64} if kind == "gpt2" else {"hidden_size": 64, "intermediate_size": 128}
    name = save(tmp_path / "base", kind, **sizes)
    model = nudge(causal(name, lora=LORA, quantize="nf4", dropout=0))
    expected, saved = model.logits(TOKENS), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model({"tokens": TOKENS, "targets": TOKENS})["loss"].backward()
    assert not any(t.shape == (64, 64) for t in saved)  # no unpacked weight waits for backward
    ours = {n: p.grad for n, p in model.network.named_parameters() if p.requires_grad}
    model.export(tmp_path / "export", None)
    torch.testing.assert_close(OPEN_LM(tmp_path / "export")(TOKENS).logits, expected)
    assert all(
        "lora" in key for key in load_file(tmp_path / "export/adapter/adapter_model.safetensors")
    )

    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = OPEN_LM(name, quantization_config=nf4, device_map="cpu")
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "export/adapter", is_trainable=True)
    for module in theirs.modules():  # in eval mode, some CPUs take a bf16 kernel
        module.training = type(module).__name__ == "Linear4bit"
    logits = theirs(TOKENS).logits
    torch.nn.functional.cross_entropy(logits.mT, TOKENS, reduction="sum").backward()
    found = {n: p.grad for n, p in theirs.named_parameters() if p.requires_grad}
    torch.testing.assert_close((logits, found), (expected, ours), rtol=1e-4, atol=1e-4)
