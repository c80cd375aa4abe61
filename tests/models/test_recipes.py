"""Each example model, through the real command: the promise, a resume and the export."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.harness import curve, isotrain

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("recipes")]  # they share their runs

SMALL = [
    *("logger=none", "device=cpu", "scheduler=constant", "scheduler.warmup_steps=0"),
    *("trainer.batch_size=7", "trainer.micro_batch_size=2", "trainer.log_every=1"),
    # Adam would blow rounding up to full steps where the true gradient is zero (a key's bias).
    *("optimizer=sgd", "optimizer.lr=0.1", "data.val_fraction=0.01", "trainer.max_steps=4"),
]
LAYOUTS = {
    "single": [],
    "ddp": ["num_processes=2"],
    "zero2": ["sharding=zero", "sharding.chunk_size=2KiB", "num_processes=2"],
    "zero3": ["sharding=zero", "sharding.stage=3", "num_processes=3", "trainer.max_steps=2"],
    "fsdp": ["sharding=fsdp", "num_processes=2"],
}


def commands(folder, *overrides):
    """A run on every layout. That of stage 3 stops half way, and ends on fsdp."""
    for name, layout in LAYOUTS.items():
        yield ["train", *SMALL, *overrides, *layout, f"run_dir={folder / name}"]
    yield ["resume", str(folder / "zero3"), "trainer.max_steps=4", *LAYOUTS["fsdp"]]


def assert_one_experiment(folder, metrics, layouts=tuple(LAYOUTS)[1:]):
    weights = load_file(folder / "single/model.safetensors")
    for name in layouts:
        torch.testing.assert_close(load_file(folder / name / "model.safetensors"), weights)
        for metric in ("train/loss", "grad_norm", *metrics):
            expected = curve(folder / "single", metric)
            found = curve(folder / name, metric)
            assert 4 in expected
            assert {step: found[step] for step in expected} == pytest.approx(expected, rel=1e-5)


def test_resnet(tmp_path):
    for command in commands(tmp_path, "experiment=image_classifier", "model.widths=[4,8]"):
        assert "builds the whole model" not in isotrain(*command)
    assert_one_experiment(tmp_path, ["val/loss", "val/accuracy"])


@pytest.fixture(scope="module")
def pretrained_runs(tmp_path_factory):
    pytest.importorskip("transformers")
    pytest.importorskip("peft")
    from tests.models.tiny import save

    root = tmp_path_factory.mktemp("pretrained")
    save(root / "gpt2", "gpt2", tokenizer=True)  # tied, with dropout
    save(root / "llama", "llama", tokenizer=True, shard_size="10KB")
    save(root / "distilbert", "distilbert", "AutoModelForMaskedLM", tokenizer=True)
    cases = {
        "finetune": ["experiment=finetune", f"model.name={root / 'gpt2'}"],
        "lora": ["experiment=lora", f"model.name={root / 'llama'}", "model.lora.lora_dropout=0.1"],
        "classifier": ["model=hf_classifier", "data=labelled", f"model.name={root / 'distilbert'}"],
    }
    todo = []
    for name, overrides in cases.items():
        todo += commands(root / name, *overrides, "data.seq_len=64", "data.overlong=cut")
        todo.append(["export", str(root / name / "zero3")])
    output = isotrain(Path(__file__).with_name("preloaded.py"), json.dumps(todo), timeout=400)
    assert "builds the whole model" not in output
    return root


@pytest.mark.parametrize("name", ["finetune", "lora", "classifier"])
def test_pretrained_models_keep_the_promise(pretrained_runs, name):
    metrics = ["val/loss", "val/accuracy"] if name == "classifier" else ["val/loss"]
    assert_one_experiment(pretrained_runs / name, metrics)


@pytest.mark.parametrize(("name", "base"), [("finetune", "gpt2"), ("lora", "llama")])
def test_an_exported_language_model_scores_what_the_run_logged(pretrained_runs, name, base):
    from transformers import AutoModelForCausalLM

    from isotrain.data.pairs import pairs

    run = pretrained_runs / name / "zero3"
    data = pairs(tokenizer=str(run / "export"), seq_len=64, overlong="cut", val_fraction=0.01)
    batch = data.collate([data.val[index] for index in range(len(data.val))])

    def score(folder):
        logits = AutoModelForCausalLM.from_pretrained(folder)(batch["tokens"]).logits
        return torch.nn.functional.cross_entropy(logits.mT, batch["targets"]).item()

    assert score(run / "export") == pytest.approx(curve(run, "val/loss")[4], rel=1e-5)
    assert score(run / "export") < score(pretrained_runs / base) - 1e-3


def test_an_exported_classifier_scores_what_the_run_logged(pretrained_runs):
    from transformers import AutoModelForSequenceClassification

    from isotrain.data.labelled import labelled

    run = pretrained_runs / "classifier/zero3"
    data = labelled(tokenizer=str(run / "export"), seq_len=64, overlong="cut", val_fraction=0.01)
    batch = data.collate([data.val[index] for index in range(len(data.val))])
    model = AutoModelForSequenceClassification.from_pretrained(run / "export")
    output = model(batch["tokens"], batch["mask"], labels=batch["targets"])
    assert output.loss.item() == pytest.approx(curve(run, "val/loss")[4], rel=1e-5)
    assert model.config.id2label == {0: "negative", 1: "positive"}


POST_TRAINING = {  # for each experiment, its layouts beside one process
    "qlora": ["ddp", "zero1", "zero2", "zero3"],
    "dpo": ["zero3"],
    "dpo_lora": ["ddp", "zero3"],
    "scratch": ["zero3"],
}


@pytest.fixture(scope="module")
def post_training(tmp_path_factory):
    """QLoRA on chats with a new token, and from that run DPO with and without LoRA."""
    for library in ("transformers", "peft", "bitsandbytes"):
        pytest.importorskip(library)
    from tests.models.tiny import save

    root = tmp_path_factory.mktemp("post_training")
    name = save(root / "base", "llama", tokenizer=True, max_position_embeddings=256)
    start = [f"model.name={name}", "model.new_tokens=[Spell]"]
    dpo = ["experiment=hf_dpo", *start, f"init_from={root / 'qlora/single'}"]
    experiments = {
        "qlora": ["experiment=lora", "data=chat", *start, "model.quantize=nf4"],
        "dpo": dpo,
        "dpo_lora": [*dpo, "model.lora.r=2", "trainer.activation_checkpointing=true"],
        "scratch": ["experiment=finetune", f"model.name={name}", "model.pretrained=false"],
    }
    layouts = LAYOUTS | {"zero1": [*LAYOUTS["zero2"], "sharding.stage=1"]}
    layouts["zero3"] = [*LAYOUTS["zero3"], "num_processes=2", "sharding.chunk_size=1KiB"]
    todo = []
    for case, overrides in experiments.items():
        for layout in ("single", *POST_TRAINING[case]):
            run = f"run_dir={root / case / layout}"
            todo.append(["train", *SMALL, *overrides, *layouts[layout], run])
        todo.append(["resume", str(root / case / "zero3"), "trainer.max_steps=4", *layouts["fsdp"]])
    todo += [["export", str(root / case / "zero3")] for case in ("qlora", "dpo_lora")]
    todo += [["plan", *SMALL, *experiments[case]] for case in ("qlora", "dpo_lora")]
    output = isotrain(Path(__file__).with_name("preloaded.py"), json.dumps(todo), timeout=600)
    warnings = [line for line in output.splitlines() if line.startswith("Warning:")]
    assert all("The run grows from 2 to 4" in line for line in warnings), warnings
    assert "cannot be traced" not in output
    return root


@pytest.mark.parametrize("case", POST_TRAINING)
def test_post_training_keeps_the_promise(post_training, case):
    assert_one_experiment(post_training / case, ["val/loss"], POST_TRAINING[case])


def test_dpo_starts_from_the_run_and_exports_what_it_logged(post_training):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    import isotrain as library

    run = post_training / "dpo_lora/zero3"
    assert curve(run, "train/loss")[1] == pytest.approx(torch.tensor(2.0).log().item())
    tokens, model = torch.tensor([[254, 256, 40, 50, 255]]), library.load(run)
    with torch.no_grad(), model._reference() as reference:
        tuned = AutoModelForCausalLM.from_pretrained(post_training / "qlora/zero3/export")
        torch.testing.assert_close(reference(tokens).logits, tuned(tokens).logits)
    base = AutoModelForCausalLM.from_pretrained(post_training / "base")
    base.resize_token_embeddings(257, mean_resizing=False)
    adapted = PeftModel.from_pretrained(base, run / "export/adapter")
    for exported in adapted, AutoModelForCausalLM.from_pretrained(run / "export"):
        torch.testing.assert_close(exported(tokens).logits, model.logits(tokens))
