"""What a run counts, fingerprints and times, and how often it compiles or waits for the device."""

import functools
import json
import re

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from isotrain.models.gpt import GPT
from isotrain.training import blocks
from isotrain.training.batches import MicroBatch
from isotrain.training.sums import TOKENS, count
from tests.checkpoint.lives import layout
from tests.harness import curve, isotrain
from tests.toys import toy


def test_tokens_leave_the_padding_out():
    tokens, targets = (
        torch.ones(2, 4).long(),
        torch.tensor([[-100, 1, 1, 1], [-100, 1, -100, -100]]),
    )
    for more, expected in [({}, 8), ({"targets": targets}, 6), ({"mask": targets > 0}, 4)]:
        assert count(None, MicroBatch({"tokens": tokens, **more}, 2, 0))[TOKENS] == expected


def test_epochs_fingerprints_and_the_profile(tmp_path):
    run = [*toy(), "exact=true", "trainer.max_steps=11", "trainer.eval_every_epochs=1"]
    isotrain("train", *run, f"run_dir={tmp_path}/one")
    many = ["train", *run, *layout("zero3", 2), f"run_dir={tmp_path}/two"]
    isotrain(*many, "trainer.pause_at=2")
    file = tmp_path / "two/fingerprints.jsonl"
    file.write_text(file.read_text() + '{"step": 3, "weights": {}}\n{"step": 4, "wei')
    output = isotrain(*many, "trainer.profile=true")

    assert file.read_text() == (tmp_path / "one/fingerprints.jsonl").read_text()
    last, weights = file.read_text().splitlines()[-1], load_file(tmp_path / "one/model.safetensors")
    sums = {name: f"{w.view(np.uint32).sum(dtype=np.uint32):08x}" for name, w in weights.items()}
    assert json.loads(last) == {"step": 11, "weights": sums}

    assert list(curve(tmp_path / "two", "val/loss")) == [5, 10, 11]  # 45 samples in batches of 11
    assert (
        curve(tmp_path / "two", "epoch")[10] == 2 and curve(tmp_path / "two", "samples")[10] == 90
    )
    times = dict(re.findall(r"(\w+) ([\d.]+) ms", output))
    assert list(times) == ["data", "forward", "backward", "step", "communication"]
    assert min(map(float, times.values())) > 0


@pytest.mark.slow
def test_a_short_batch_and_evaluation_leave_training_its_static_graph(monkeypatch):
    graphs, runs = [], []

    def backend(graph, inputs, **_):
        graphs.append(any(isinstance(value, torch.SymInt) for value in inputs))
        return lambda *arguments, dynamic=graphs[-1]: runs.append(dynamic) or graph(*arguments)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    model = GPT(11, layers=2, heads=1, width=8)
    blocks.transform(model, None, recompute=False, compile=True)
    for rows, length, training in [
        (4, 6, 1),
        (3, 6, 1),
        (4, 6, 0),
        (1, 2, 0),
        (1, 3, 0),
        (4, 6, 1),
    ]:
        with torch.set_grad_enabled(bool(training)):
            model.train(bool(training)).logits(torch.zeros(rows, length).long())
    assert graphs == [False, True] and runs == [False] * 2 + [True] * 2 + [False] * 2
