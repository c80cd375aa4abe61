"""`isotrain prepare`, `predict`, `eval --split test`, and `sample` on a chat."""

import json

import pytest

import isotrain as api
from isotrain.commands import sample
from isotrain.data import load_tokenizer
from isotrain.training.generation import generate
from tests.checkpoint.lives import layout
from tests.harness import isotrain, summary
from tests.toys import TINY

CHAT = [o for o in TINY if not o.startswith("data.")] + ["data=chat", "data.val_fraction=0.01"]


def conversations(file, count):
    turns = [[("user", f"Spell {n}."), ("assistant", "one" + " two" * n)] for n in range(count)]
    records = ({"messages": [{"role": r, "content": c} for r, c in one]} for one in turns)
    file.write_text("\n".join(map(json.dumps, records)))
    return file


@pytest.fixture(scope="module")
def chat_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    test = f"data.test_path={conversations(folder / 'held.jsonl', 7)}"
    packed = ["data.pack=true", "data.seq_len=96", "data.overlong=cut", "trainer.eval_samples=2"]
    isotrain("train", *CHAT, test, *packed, f"run_dir={folder}/run")
    return folder / "run"


def test_the_test_split_is_evaluated_whole_and_equals_its_samples_losses(chat_run, tmp_path):
    assert not any(key.startswith("test/") for key in summary(chat_run))
    row = json.loads(isotrain("eval", chat_run, "--split", "test").splitlines()[-1])
    isotrain("predict", chat_run, "-o", tmp_path / "out.jsonl", *layout("zero3", 3))
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    counts = [4 + 4 * n for n in range(7)]
    assert [(one["index"], one["loss_count"]) for one in rows] == list(enumerate(counts))
    mean = sum(one["loss"] * one["loss_count"] for one in rows) / sum(counts)
    assert row == {"step": 6, "test/loss": pytest.approx(mean, rel=1e-6)}
    assert "Did you mean 'test'" in isotrain(
        "predict", chat_run, "--split", "tset", "-o", tmp_path / "x.csv", code=1
    )


def test_sampling_applies_the_chat_template(chat_run):
    model, tokenizer = api.load(chat_run), load_tokenizer(chat_run / "tokenizer")
    opening = "user:\nSpell 1.\nassistant:\n"
    whole = generate(model.logits, tokenizer, opening, 9, 96, "cpu", temperature=0)
    options = ["--prompt", "Spell 1.", "--tokens", "9", "--temperature", "0"]
    assert opening + isotrain("sample", chat_run, *options) == whole + "\n"


def test_sampling_offers_the_tools(chat_run, monkeypatch, capsys):
    def shown(logits, tokenizer, *_, chat, **settings):
        return tokenizer.decode(chat)

    monkeypatch.setattr(sample, "generate", shown)
    sample.main([str(chat_run), "--prompt=Hi", '--tools=[{"name": "add"}]'])
    tools = '[{"type": "function", "function": {"name": "add"}}]'
    assert capsys.readouterr().out == f"tools:\n{tools}\nuser:\nHi\nassistant:\n\n"


def test_prepare_marks_what_has_no_loss(tmp_path):
    path = conversations(tmp_path / "chats.jsonl", 2)
    output = isotrain("prepare", "data=chat", f"data.path={path}", "data.val_fraction=0")
    assert "train: 2 samples" in output and "[[user:\nSpell 0.\nassistant:\n]]one" in output
    output = isotrain("prepare", "data=labelled")
    assert "classes: negative, positive" in output and "Its class is negative" in output
