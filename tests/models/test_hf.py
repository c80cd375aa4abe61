import json
import logging
import sys

import pytest
import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file
from torch._subclasses import FakeTensorMode

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from isotrain.errors import UserError  # noqa: E402
from isotrain.models import hf_weights  # noqa: E402
from isotrain.models.hf import CausalLM, Classifier  # noqa: E402
from isotrain.training.initialise import empty_parameters  # noqa: E402
from tests.models.tiny import VOCAB, save  # noqa: E402

OPEN_LM = transformers.AutoModelForCausalLM.from_pretrained
OPEN_CLASSIFIER = transformers.AutoModelForSequenceClassification.from_pretrained
LORA = {"r": 2, "lora_alpha": 4, "target_modules": "all-linear"}
TOKENS = torch.randint(3, VOCAB, (3, 10), generator=torch.Generator().manual_seed(0))


def causal(name, **options):
    return CausalLM(str(name), **{"vocab_size": VOCAB, "seq_len": 16, **options}).eval()


def classifier(name, **options):
    info = {"classes": ["a", "b", "c"], "vocab_size": VOCAB, "seq_len": 16, "pad_id": 1}
    return Classifier(str(name), **{**info, **options}).eval()


def rewrite(folder, change):
    file = f"{folder}/model.safetensors"
    tensors = change({key: value.clone() for key, value in load_file(file).items()})
    save_file(tensors, file, {"format": "pt"})


def assert_same_weights(ours, theirs, except_for=()):
    """Parameters and buffers, also the buffers that no file holds."""
    ours, theirs = ({**m.state_dict(), **dict(m.named_buffers())} for m in (ours, theirs))
    assert ours.keys() == theirs.keys()
    for key in ours:
        if not key.startswith(except_for):
            torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=0, msg=key)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gpt_neox", "mixtral", "glm4_moe"])
def test_language_models_equal_from_pretrained(tmp_path, kind):
    extra = {"moe_intermediate_size": 8} if kind == "glm4_moe" else {}
    save(tmp_path, kind, shard_size="10KB", **extra)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model, theirs = causal(tmp_path), OPEN_LM(tmp_path)
    assert_same_weights(model.network, theirs)
    assert len(list(model.parameters())) == len(list(theirs.parameters()))  # the same ties

    targets = TOKENS.roll(-1, 1)
    targets[:, -1] = -100
    batch = {"tokens": TOKENS, "targets": targets}
    loss = model(batch)["loss"] / model.counts(batch)["loss"]
    torch.testing.assert_close(loss, theirs(TOKENS, labels=TOKENS).loss)


@pytest.mark.parametrize(
    ("kind", "saved_as", "new"),
    [
        ("distilbert", "AutoModelForMaskedLM", ("pre_classifier", "classifier")),
        ("bert", "AutoModelForMaskedLM", ("bert.pooler", "classifier")),
        ("bert", "AutoModel", ("classifier",)),  # keys without the base model's prefix
        ("bert", "AutoModelForSequenceClassification", ("classifier",)),  # two labels, not three
        ("roberta", "AutoModelForMaskedLM", ("classifier.dense", "classifier.out_proj")),
        ("nomic_bert", "AutoModel", ("classifier",)),
        ("llama", "AutoModelForCausalLM", ("score",)),
    ],
)
def test_classifiers_equal_from_pretrained_but_for_a_new_head(
    tmp_path, caplog, kind, saved_as, new
):
    save(tmp_path, kind, saved_as)
    with caplog.at_level(logging.INFO, "isotrain"):
        model = classifier(tmp_path)
    theirs, report = OPEN_CLASSIFIER(
        tmp_path, num_labels=3, ignore_mismatched_sizes=True, output_loading_info=True
    )
    theirs_new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    assert_same_weights(model.network, theirs, except_for=tuple(theirs_new))
    for key in theirs_new:
        value = model.network.get_parameter(key)
        assert 0.01 < value.std() < 0.03 if value.ndim > 1 else not value.any()
    assert all(head in caplog.text for head in new)

    # Padding changes nothing, so neither does the company that a text has in its micro-batch.
    mask = torch.arange(10) < torch.tensor([[10], [4], [7]])
    batch = {"tokens": TOKENS.where(mask, 1), "mask": mask, "targets": torch.tensor([0, 2, 1])}
    chances = model.predict_step(batch)["probabilities"][range(3), batch["targets"]]
    torch.testing.assert_close(-chances.log().sum(), model(batch)["loss"])
    alone = torch.cat(
        [model.network(row[keep][None]).logits for row, keep in zip(TOKENS, mask, strict=True)]
    )
    result = model(batch)
    expected = torch.nn.functional.cross_entropy(alone, batch["targets"], reduction="sum")
    torch.testing.assert_close(result["loss"], expected)
    assert result["accuracy"] == (alone.argmax(1) == batch["targets"]).sum()


def test_a_trained_head_of_the_right_size_is_kept_and_legacy_names_are_read(tmp_path):
    save(tmp_path, "bert", "AutoModelForSequenceClassification", num_labels=3)
    theirs = OPEN_CLASSIFIER(tmp_path)
    old = lambda key: key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")  # noqa: E731
    rewrite(tmp_path, lambda tensors: {old(key): value for key, value in tensors.items()})
    assert_same_weights(classifier(tmp_path).network, theirs)


def test_bf16_files_give_fp32_parameters(tmp_path):
    OPEN_LM(save(tmp_path / "fp32", "llama")).bfloat16().save_pretrained(tmp_path)
    assert_same_weights(causal(tmp_path).network, OPEN_LM(tmp_path, dtype=torch.float32))


@pytest.mark.parametrize("zipped", [True, False])
def test_bin_files(tmp_path, zipped):
    theirs = OPEN_LM(save(tmp_path / "source", "gpt2"))
    theirs.config.save_pretrained(tmp_path)
    file = tmp_path / "pytorch_model.bin"
    torch.save(theirs.state_dict(), file, _use_new_zipfile_serialization=zipped)
    assert_same_weights(causal(tmp_path).network, theirs)


def test_either_end_of_a_tie_will_do_but_the_ends_must_agree(tmp_path):
    theirs = OPEN_LM(save(tmp_path, "llama"))
    embedding = "model.embed_tokens.weight"
    rewrite(tmp_path, lambda tensors: {"lm_head.weight": tensors.pop(embedding), **tensors})
    assert_same_weights(causal(tmp_path).network, theirs)

    rewrite(tmp_path, lambda tensors: {**tensors, embedding: tensors["lm_head.weight"] + 1})
    with pytest.raises(UserError, match="tie_word_embeddings=false"):
        causal(tmp_path)
    untied = causal(tmp_path, config={"tie_word_embeddings": False})
    assert_same_weights(untied.network, OPEN_LM(tmp_path))


@pytest.mark.parametrize(
    ("context", "lora"),
    [(init_empty_weights, None), (init_empty_weights, LORA), (FakeTensorMode, None)],
)
def test_a_model_without_real_parameters_needs_only_the_config(tmp_path, context, lora):
    save(tmp_path, "llama")
    (tmp_path / "model.safetensors").unlink()
    with context():
        causal(tmp_path, lora=lora)
        classifier(tmp_path, lora=lora)
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        causal(tmp_path, lora=lora)


def test_init_weights_reads_only_that_modules_tensors(tmp_path, monkeypatch):
    theirs = OPEN_LM(save(tmp_path, "gpt2"))
    reads, read = [], hf_weights._read
    monkeypatch.setattr(hf_weights, "_read", lambda *args: reads.append(args[1]) or read(*args))
    with init_empty_weights():
        model = causal(tmp_path)
    name = "transformer.h.1.mlp.c_fc"
    module = model.network.get_submodule(name).to_empty(device="cpu")
    model.init_weights(module)
    assert reads == [f"{name}.weight", f"{name}.bias"]
    assert_same_weights(module, theirs.get_submodule(name))

    whole, before = causal(tmp_path), len(reads)
    for module in whole.modules():
        whole.init_weights(module)
    assert len(reads) == before  # the constructor has read them


@pytest.mark.parametrize(
    ("kind", "saved_as", "build", "opener"),
    [
        ("gpt2", "AutoModelForCausalLM", causal, OPEN_LM),
        ("mixtral", "AutoModelForCausalLM", causal, OPEN_LM),
        ("distilbert", "AutoModelForMaskedLM", classifier, OPEN_CLASSIFIER),
        ("bert", "AutoModelForMaskedLM", classifier, OPEN_CLASSIFIER),
    ],
)
def test_lora_starts_as_the_base_and_exports_merged_with_its_adapter(
    tmp_path, kind, saved_as, build, opener
):
    base, folder = save(tmp_path / "base", kind, saved_as), tmp_path / "export"
    model = build(base, lora=LORA)
    hidden = {"input_ids": TOKENS, "output_hidden_states": True}
    torch.testing.assert_close(
        model.network(**hidden).hidden_states, opener(base)(**hidden).hidden_states
    )
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert all("lora_" in name or "modules_to_save" in name for name in trainable)
    before = model.network(TOKENS).logits
    for parameter in trainable.values():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    expected = model.network(TOKENS).logits
    assert (expected - before).abs().max() > 1e-2

    model.export(folder, None)
    merged = opener(folder)
    torch.testing.assert_close(merged(TOKENS).logits, expected)
    labels = {"num_labels": 3} if build is classifier else {}
    adapted = peft.PeftModel.from_pretrained(opener(base, **labels), folder / "adapter")
    torch.testing.assert_close(adapted(TOKENS).logits, expected)
    if labels:
        assert merged.config.id2label == {0: "a", 1: "b", 2: "c"}


def test_export_keeps_the_generation_settings(tmp_path):
    save(tmp_path, "llama")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 6]}))
    causal(tmp_path).export(tmp_path / "export", None)
    assert OPEN_LM(tmp_path / "export").generation_config.eos_token_id == [5, 6]


def test_dropout_is_kept_unless_it_is_set(tmp_path):
    save(tmp_path, "gpt2")
    kept, removed = causal(tmp_path).train(), causal(tmp_path, dropout=0).train()
    assert not torch.equal(kept.logits(TOKENS), kept.logits(TOKENS))
    assert torch.equal(removed.logits(TOKENS), removed.logits(TOKENS))


def test_a_smaller_vocabulary_than_the_models_own_is_refused(tmp_path):
    name = save(tmp_path, "gpt2", tokenizer=True)
    with pytest.raises(UserError, match=r"has 100 tokens.*foreign_tokenizer"):
        causal(name, vocab_size=100)
    model = causal(name, vocab_size=100, foreign_tokenizer=True)
    assert model.logits(TOKENS % 100).shape == (3, 10, 100)
    causal(save(tmp_path / "padded", "gpt2", tokenizer=True, vocab_size=2 * VOCAB))


@pytest.mark.parametrize("lora", [None, LORA])
@pytest.mark.parametrize(
    ("labels", "classes", "rows"),
    [
        (["POSITIVE", "negative", "neutral"], ["negative", "neutral", "positive"], [1, 2, 0]),
        (["yes", "no", "maybe"], ["no", "other"], [1, None]),
        (["yes", "no", "maybe"], ["a", "b", "c"], [None, None, None]),
        (["yes", "no", "maybe"], ["2", "0", "1"], [2, 0, 1]),
        (["LABEL_0", "LABEL_1", "LABEL_2"], ["a", "b", "c"], [0, 1, 2]),
    ],
)
def test_a_trained_heads_rows_are_matched_by_name(tmp_path, labels, classes, rows, lora):
    auto = "AutoModelForSequenceClassification"
    save(tmp_path, "distilbert", auto, id2label=dict(enumerate(labels)))
    theirs = OPEN_CLASSIFIER(tmp_path)(TOKENS).logits
    ours = classifier(tmp_path, classes=classes, lora=lora).network(TOKENS).logits
    for column, row in zip(ours.T, rows, strict=True):
        equal = [index for index in range(3) if torch.allclose(column, theirs[:, index], atol=1e-6)]
        assert equal == ([] if row is None else [row])


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mixtral"])
def test_without_pretrained_weights_it_starts_as_transformers_would(tmp_path, kind):
    config = transformers.AutoConfig.from_pretrained(save(tmp_path / "whole", kind))
    config.save_pretrained(tmp_path)  # and no weights
    theirs = transformers.AutoModelForCausalLM.from_config(config)

    def build(seed):
        torch.manual_seed(seed)
        return causal(tmp_path, pretrained=False)

    ours = build(0).network
    for key, value in ours.named_parameters():
        expected = theirs.get_parameter(key)
        # GPT-2 halves the deviation of c_proj, by a rule of the module above it.
        assert value.std().item() == pytest.approx(expected.std().item(), rel=0.25), key
        assert value.mean().item() == pytest.approx(expected.mean().item(), abs=0.01), key
    assert not torch.equal(*(next(network.parameters()) for network in (ours, build(1).network)))
    with empty_parameters():
        empty = build(0)
    for path, module in empty.network.named_modules():
        if list(module.parameters(recurse=False)):
            empty.init_weights(module.to_empty(device="cpu", recurse=False))
            assert_same_weights(module, ours.get_submodule(path))


def test_all_linear_spares_fused_experts_and_so_does_the_adapter(tmp_path):
    name = save(tmp_path, "qwen2_moe", num_hidden_layers=3)

    def adapted(network):
        return {key for key, module in network.named_modules() if hasattr(module, "lora_A")}

    model = causal(name, lora=LORA)
    layers = adapted(model.network)
    assert {key.split(".")[5:7][-1] for key in layers} == {
        *("q_proj", "k_proj", "v_proj", "o_proj", "shared_expert", "shared_expert_gate")
    }
    assert any(
        ".experts" in k for k in adapted(causal(name, lora=LORA | {"experts": True}).network)
    )
    model.export(tmp_path / "export", None)
    again = peft.PeftModel.from_pretrained(OPEN_LM(name), tmp_path / "export/adapter")
    assert adapted(again) == layers


@pytest.mark.parametrize(("follows", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_fused_experts_compute_in_the_autocast_dtype(tmp_path, monkeypatch, follows, dtype):
    model, seen = causal(save(tmp_path, "mixtral"), autocast_experts=follows), set()
    plain = torch.nn.functional.grouped_mm

    def grouped_mm(inputs, weight, **options):
        seen.add(weight.dtype)
        return plain(inputs, weight, **options)

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", grouped_mm)
    with torch.autocast("cpu", torch.bfloat16):
        model({"tokens": TOKENS, "targets": TOKENS})["loss"].backward()
    weight = model.network.model.layers[0].mlp.experts.down_proj
    assert seen == {dtype} and weight.dtype == torch.float32 and weight.grad.any()


def test_a_run_is_held_to_the_commit_that_it_began_with(tmp_path, monkeypatch):
    """The hub is off, so the cache stands for it."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository, old, new = tmp_path / "models--some--model", "a" * 40, "b" * 40
    first = OPEN_LM(save(repository / "snapshots" / old, "llama", tokenizer=True))
    save(repository / "snapshots" / new, "gpt2", tokenizer=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(old)
    (repository / "refs/other").write_text(new)
    assert CausalLM.derive({"name": "some/model", "revision": "other"}) == {"revision": new}
    assert CausalLM.derive({"name": str(repository / "snapshots" / old)}) == {}
    recorded = CausalLM.derive({"name": "some/model"})
    (repository / "refs/main").write_text(new)
    assert_same_weights(causal("some/model", **recorded).network, first)
    assert CausalLM.context_length({"name": "some/model", **recorded}) == 66

    (repository / "snapshots" / old / "model.safetensors").unlink()
    with pytest.raises(
        UserError, match=f"lacks its weights.*hf download some/model --revision {old}"
    ):
        CausalLM.derive({"name": "some/model", **recorded})


def test_mistakes_get_short_messages(tmp_path, monkeypatch):
    gpt2 = save(tmp_path / "gpt2", "gpt2")
    roberta = save(tmp_path / "roberta", "roberta", "AutoModelForMaskedLM")
    gap, cut = save(tmp_path / "gap", "gpt2"), save(tmp_path / "cut", "gpt2")
    rewrite(gap, lambda tensors: {k: v for k, v in tensors.items() if "h.1.ln_2.bias" not in k})
    (tmp_path / "cut/model.safetensors").write_text("version https://git-lfs")
    classifier(roberta, seq_len=64)
    cases = {
        "neither a folder": lambda: causal(tmp_path / "nowhere"),
        "Set model.lora.r": lambda: causal(gpt2, quantize="nf4"),
        "needs data that is read by": lambda: causal(gpt2, new_tokens=["<new>"]),
        "nobody/nothing .* cannot reach": lambda: causal("nobody/nothing"),
        "has 64 positions. Lower data.seq_len from 65": lambda: causal(gpt2, seq_len=65),
        "has 64 positions. Lower": lambda: classifier(roberta, seq_len=65),
        "The data has 300 tokens": lambda: causal(gpt2, vocab_size=300),
        "is an encoder": lambda: causal(roberta),
        "holds nothing for transformer.h.1.ln_2.bias": lambda: causal(gap),
        "holds nothing for transformer.h.1": lambda: classifier(gap),
        "holds shape .64, 16. for": lambda: causal(gpt2, config={"n_positions": 99}),
        "is damaged": lambda: causal(cut),
        "Did you mean 'n_layer'": lambda: causal(gpt2, config={"n_layers": 1}),
        "Did you mean 'lora_alpha'": lambda: causal(gpt2, lora={"r": 2, "alpha": 2}),
        "model.lora: .*q_proj": lambda: causal(gpt2, lora={"r": 2, "target_modules": ["q_proj"]}),
        "must not name embeddings": lambda: causal(gpt2, lora={"r": 2, "target_modules": ["wpe"]}),
        "one label": lambda: causal(gpt2).counts({"tokens": TOKENS, "targets": TOKENS[:, 0]}),
    }
    for message, mistake in cases.items():
        with pytest.raises(UserError, match=message) as caught:
            mistake()
        assert "\n" not in str(caught.value)
    for library in ("peft", "transformers"):
        monkeypatch.setitem(sys.modules, library, None)
        with pytest.raises(UserError, match=rf"needs {library}.*\[hf\]"):
            causal(gpt2, lora=LORA)


PACKED = {"tokens": TOKENS, "targets": TOKENS, "position_ids": torch.arange(10).repeat(3, 1) % 6}


@pytest.mark.parametrize(("kind", "lora"), [("gpt2", None), ("llama", LORA), ("mixtral", None)])
def test_packed_samples_have_the_loss_that_they_have_alone(tmp_path, kind, lora):
    model = causal(save(tmp_path, kind), lora=lora)
    apart = sum(model({"tokens": part, "targets": part})["loss"] for part in TOKENS.split(6, 1))
    before = torch.get_rng_state()
    torch.testing.assert_close(model(PACKED)["loss"], apart)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("kind", ["bloom", "mamba"])
def test_a_model_that_mixes_packed_samples_is_refused(tmp_path, kind):
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCAB, hidden_size=16, num_hidden_layers=2
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"is a {kind}, which mixes packed samples"):
        causal(tmp_path)(PACKED)


def test_texts_without_a_label_are_not_counted(tmp_path):
    model = classifier(save(tmp_path, "bert", "AutoModel"))
    assert model.counts({"targets": torch.tensor([0, -100, 2])}) == {"loss": 2, "accuracy": 2}
