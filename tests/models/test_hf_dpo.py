"""DPO beside TRL's trainer, and starting from the weights of another run."""

import pytest
import torch
import yaml
from safetensors.torch import save_file

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from isotrain.errors import UserError  # noqa: E402
from isotrain.models.hf_dpo import DPO  # noqa: E402
from isotrain.training.head_loss import whole_logits  # noqa: E402
from tests.harness import needs_package  # noqa: E402
from tests.models.test_head_loss import small_pieces  # noqa: E402, F401
from tests.models.test_hf import LORA, OPEN_LM, TOKENS, causal  # noqa: E402
from tests.models.test_hf_export import nudge, tokenizer_of  # noqa: E402
from tests.models.tiny import VOCAB, save  # noqa: E402

PAIRS = [
    {"prompt_ids": [5, 6, 7], "chosen_ids": [8, 9, 2], "rejected_ids": [10, 2]},
    {"prompt_ids": [11], "chosen_ids": [12, 2], "rejected_ids": [13, 14, 15, 16, 17, 2]},
    {"prompt_ids": [20, 21], "chosen_ids": [22, 23, 24, 2], "rejected_ids": [25, 26, 2]},
]


def dpo(name, **options):
    return DPO(str(name), **{"vocab_size": VOCAB, "seq_len": 16, **options})


def batch_of(pairs):
    tokens, targets = torch.ones(len(pairs), 2, 7).long(), torch.full((len(pairs), 2, 7), -100)
    for row, pair in enumerate(pairs):
        for side, answer in enumerate([pair["chosen_ids"], pair["rejected_ids"]]):
            ids = pair["prompt_ids"] + answer
            tokens[row, side, : len(ids) - 1] = torch.tensor(ids[:-1])
            targets[row, side, len(ids) - 1 - len(answer) : len(ids) - 1] = torch.tensor(answer)
    return {"tokens": tokens, "targets": targets}


@needs_package("trl")
@pytest.mark.parametrize(("kind", "lora"), [("llama", None), ("gemma2", LORA), ("mixtral", None)])
def test_the_loss_and_the_gradients_are_trls(tmp_path, kind, lora):
    import datasets
    import trl

    name = save(tmp_path / "base", kind, tokenizer=True)
    # TRL's balancing loss counts each row's last token too, which we never feed to the model.
    ours = dpo(name, lora=lora, beta=0.3, balancing_loss=False)
    nudge(ours)
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "router_aux_loss_coef": 0.0}
    trainer = trl.DPOTrainer(
        OPEN_LM(name),
        None if lora else OPEN_LM(name),
        trl.DPOConfig(tmp_path, beta=0.3, gradient_checkpointing=False, **settings),
        train_dataset=datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}]),
        peft_config=lora and peft.LoraConfig(task_type="CAUSAL_LM", **lora),
    )
    trainer.model.train().load_state_dict(ours.network.state_dict())
    expected = trainer.compute_loss(trainer.model, trainer.data_collator(PAIRS))
    expected.backward()
    theirs = {n: p.grad for n, p in trainer.model.named_parameters() if p.requires_grad}
    assert abs(expected - torch.tensor(2.0).log()) > 1e-3

    def check():
        ours.zero_grad()
        parts = [ours(batch_of(pairs)) for pairs in (PAIRS[:2], PAIRS[2:])]
        loss = sum(part["loss"] for part in parts) / len(PAIRS)
        loss.backward()
        found = {n: p.grad for n, p in ours.network.named_parameters() if p.requires_grad}
        torch.testing.assert_close((loss, found), (expected, theirs))
        for name in ("chosen", "rejected"):
            reward = sum(part[f"reward_{name}"] for part in parts).item() / len(PAIRS)
            assert [reward] == pytest.approx(trainer._metrics["train"][f"rewards/{name}"], abs=1e-5)

    check()
    with whole_logits():
        check()


def test_under_lora_there_is_one_model_and_the_reference_has_no_dropout(tmp_path):
    name = save(tmp_path, "gpt2")
    model, plain = dpo(name, lora=LORA, dropout=0.5).train(), causal(name, lora=LORA)
    assert model.state_dict().keys() == plain.state_dict().keys()
    nudge(model)
    with torch.no_grad(), model._reference() as reference:
        torch.testing.assert_close(reference(TOKENS).logits, OPEN_LM(name)(TOKENS).logits)
    assert all(module.training for module in model.modules())
    model.network.get_input_embeddings().requires_grad_()
    with pytest.raises(UserError, match="part of the reference"):
        model(batch_of(PAIRS))


def test_the_balancing_loss_covers_both_answers(tmp_path):
    name, batch = save(tmp_path, "mixtral"), batch_of(PAIRS)
    model, plain = dpo(name), causal(name, balancing_loss=True)
    expected = plain.batch_loss(plain({key: rows.flatten(0, 1) for key, rows in batch.items()}))
    outputs = model(batch)
    assert len(outputs["expert_tokens"]) == len(PAIRS)
    torch.testing.assert_close(model.batch_loss(outputs), expected)


def test_other_data_is_refused(tmp_path):
    name = save(tmp_path, "gpt2")
    with pytest.raises(UserError, match="data=preferences"):
        dpo(name).counts({"tokens": TOKENS, "targets": TOKENS})
    with pytest.raises(UserError, match="model=hf_dpo"):
        causal(name).counts(batch_of(PAIRS))


def as_run(folder, model, **node):
    folder.mkdir()
    (folder / "config.yaml").write_text(yaml.safe_dump({"model": node}))
    save_file({k: v.clone() for k, v in model.state_dict().items()}, folder / "model.safetensors")
    return folder / "model.safetensors"


def start_from(file, model):
    value_of = model.convert_weights(file)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if (value := value_of(name)) is not None:
            tensor.data.copy_(value)
    return model.eval()


NF4 = {"lora": LORA, "quantize": "nf4"}


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox"])  # tied and transposed, and neither
@pytest.mark.parametrize(
    ("then", "build", "now"),
    [
        ({}, causal, {"lora": LORA}),
        ({}, dpo, {}),
        ({"lora": LORA}, causal, {}),
        ({"lora": LORA}, causal, {"lora": LORA | {"lora_alpha": 8}}),
        ({"lora": LORA | {"use_rslora": True}}, dpo, {"lora": LORA | {"use_rslora": True}}),
        pytest.param(NF4, dpo, {}, marks=needs_package("bitsandbytes")),
    ],
)
def test_a_run_starts_as_the_model_that_another_trained(tmp_path, kind, then, build, now):
    name = save(tmp_path / "base", kind, tokenizer=True)
    more = tokenizer_of(name, new_tokens=["<new>"])
    tokens = TOKENS.index_fill(1, torch.tensor([2]), VOCAB)
    trained = nudge(causal(name, **then, **more))
    file = as_run(tmp_path / "run", trained, name=name, new_tokens=["<new>"], **then)
    model = start_from(file, build(name, **now, **more))
    torch.testing.assert_close(model.logits(tokens), trained.logits(tokens))
    if build is dpo:
        assert model(batch_of(PAIRS))["reward_chosen"] == 0


@needs_package("bitsandbytes")
def test_qlora_after_qlora_quantises_the_merged_original(tmp_path):
    name = save(tmp_path / "base", "llama")
    trained, unquantised = nudge(causal(name, **NF4)), causal(name, lora=LORA)
    unquantised.load_state_dict(trained.state_dict(), strict=False)
    unquantised.export(tmp_path / "merged", None)
    model = start_from(as_run(tmp_path / "run", trained, name=name, **NF4), dpo(name, **NF4))
    expected = causal(tmp_path / "merged", **NF4)
    torch.testing.assert_close(model.logits(TOKENS), expected.logits(TOKENS))


def test_adapters_that_fit_go_on_and_runs_that_cannot_serve_say_why(tmp_path):
    name, other = save(tmp_path / "base", "mixtral"), save(tmp_path / "other", "mixtral")
    file = as_run(tmp_path / "run", causal(name, lora=LORA), name=name, lora=LORA)
    assert causal(name, lora=LORA).convert_weights(file) is None
    with pytest.raises(UserError, match=f"Set model.name={name}"):  # although the shapes fit
        causal(other, lora=LORA).convert_weights(file)
    experts = LORA | {"experts": True}
    cases = {
        f"Set model.name={other}": as_run(tmp_path / "a", causal(other), name=other),
        "added tokens": as_run(tmp_path / "b", causal(name), name=name, new_tokens=["<new>"]),
        "on experts": as_run(tmp_path / "c", causal(name, lora=experts), name=name, lora=experts),
        "outside their run": file.rename(tmp_path / "alone.safetensors"),
    }
    for message, source in cases.items():
        with pytest.raises(UserError, match=message):
            dpo(name).convert_weights(source)


@pytest.mark.parametrize("change", ["chat template", "vocabulary", "no template", None])
def test_a_run_keeps_the_tokenizer_of_the_run_that_it_starts_from(tmp_path, caplog, change):
    name = save(tmp_path / "base", "llama", tokenizer=True)
    file = as_run(tmp_path / "run", causal(name), name=name)
    other = transformers.AutoTokenizer.from_pretrained(name)
    if change == "chat template":
        other.chat_template = "Tools: none. " + other.chat_template
    elif change == "vocabulary":
        other.add_tokens(["<tool>"])
    elif change == "no template":  # both runs then take the built-in one
        (tmp_path / "base/chat_template.jinja").unlink()
        other.chat_template = None
    other.save_pretrained(tmp_path / "other")
    tokenizer_of(str(tmp_path / "other"))["tokenizer"].save(saved := tmp_path / "run/tokenizer")

    if change in ("chat template", "vocabulary"):
        with pytest.raises(UserError, match=f"another {change}. Set data.tokenizer={saved}"):
            dpo(name, **tokenizer_of(name)).convert_weights(file)
    insists = change in ("chat template", "vocabulary")
    assert dpo(name, **tokenizer_of(name), foreign_tokenizer=insists).convert_weights(file)
    kept = tokenizer_of(str(saved))
    assert dpo(name, **kept).convert_weights(file) and "plain text" not in caplog.text
    kept["tokenizer"].for_chats = False
    assert dpo(name, **kept).convert_weights(file) and "plain text" in caplog.text
