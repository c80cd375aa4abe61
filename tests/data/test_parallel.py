"""Several processes fill the cache as one does."""

import os

import pytest

from isotrain.data import parallel, preparing
from isotrain.data.chat import chat
from isotrain.data.labelled import labelled
from isotrain.data.pairs import pairs
from isotrain.data.text import text
from isotrain.errors import UserError
from tests.data.files import jsonl, notes, write
from tests.data.test_chat import saved_tokenizer


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(parallel, "BATCH", 1000)


def test_results_come_from_other_processes_in_order_and_few_items_are_held():
    items = iter(range(1000))
    with preparing(workers=2):
        results = parallel.in_workers(lambda n: (n * n, os.getpid()), items, lambda _: 36)
        first, waiting = next(results), items.__length_hint__()
        found = [first, *results]
    assert waiting > 900
    assert [(n, square) for n, (square, _) in found] == [(n, n * n) for n in range(1000)]
    assert os.getpid() not in {process for _, (_, process) in found}


@pytest.mark.parametrize("read", [text, pairs, chat, labelled])
@pytest.mark.parametrize("tokenizer", ["characters", "pretrained"])
def test_the_data_is_that_of_one_process(read, tokenizer, tmp_path, monkeypatch, caplog):
    if tokenizer == "pretrained":
        saved_tokenizer(tokenizer := str(tmp_path / "tokenizer"), None)
    records = [
        {"text": f"note {n}", "label": "abc"[n % 3], "prompt": f"{n}?", "response": "x" * (1 + n)}
        | {"messages": [{"role": role, "content": str(n)} for role in ("user", "assistant")]}
        for n in range(90)
    ]
    path = write(tmp_path / "data", {"a[b].jsonl": jsonl(records)})
    alone = read(path, seq_len=256, tokenizer=tokenizer)
    caplog.set_level("INFO", "isotrain")
    monkeypatch.setattr(parallel, "REPORT_EVERY", 0)
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "another cache"))
    with preparing(workers=3):
        assert read(path, seq_len=256, tokenizer=tokenizer).fingerprint == alone.fingerprint
    assert "file 1 of 1, a[b].jsonl" in caplog.text


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"text": "a", "label": "Spam"}, "was 'spam' before"),
        ({"text": "", "label": "ham"}, "empty"),
    ],
)
def test_a_fault_in_any_batch_is_named(tmp_path, last, message):
    path = write(tmp_path / "data", {"a.jsonl": notes(0, 99) + jsonl([last])})
    with preparing(workers=2), pytest.raises(UserError, match=f"line 100: .*{message}"):
        labelled(path)
