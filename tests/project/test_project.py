"""The model and the data as plain PyTorch, and then the whole experiment."""

import pytest
import torch

import isotrain
from project.data import text
from project.model import GPT

SMALL = ["experiment=project", "model.layers=1", "model.width=32", "data.val_fraction=0.01"]
SMALL += ["trainer.max_steps=20", "trainer.sample_tokens=0", "logger=none", "device=cpu"]


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))


def curve(run, name):
    return [row[name] for row in run.metrics if name in row]


def test_targets_are_the_next_bytes_and_validation_is_the_end(tmp_path):
    (file := tmp_path / "text.txt").write_text("abcdefghijklmnopqrst")
    train, val = text(str(file), seq_len=4, val_fraction=0.25)
    assert (len(train), len(val)) == (3, 1)
    assert bytes(train[2]["tokens"].tolist()) == b"ijkl"
    assert bytes(train[2]["targets"].tolist()) == b"jklm"
    assert bytes(val[0]["tokens"].tolist()) == b"pqrs"


def test_the_model_cannot_see_ahead():
    model = GPT(vocab_size=9, seq_len=4, layers=2, heads=2, width=8, dropout=0.0)
    one, other = model.logits(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 8]]))
    torch.testing.assert_close(one[:3], other[:3])
    assert not torch.allclose(one[3], other[3])


@pytest.mark.slow
def test_it_learns_the_same_on_one_process_and_sharded_over_two(tmp_path):
    alone = isotrain.train(*SMALL, f"run_dir={tmp_path}/alone")
    sharded = isotrain.train(*SMALL, f"run_dir={tmp_path}/sharded", "sharding=zero")
    assert alone.summary["val/loss"] < 4.5  # guessing gives 5.5
    assert curve(sharded, "train/loss") == pytest.approx(curve(alone, "train/loss"), rel=1e-5)


@pytest.mark.slow
def test_a_spike_leaves_the_weights_alone(tmp_path):
    every_update = ["project.spike=0", "trainer.eval_every=10"]
    run = isotrain.train(*SMALL, *every_update, f"run_dir={tmp_path}/run")
    halfway, last = curve(run, "val/loss")
    assert halfway == last
    assert curve(run, "train/skipped")[-1] == 20
