"""Streams: one curve on any layout, after a stop, and at their end."""

import os
import random
import re
import signal

import pytest
import torch

from isotrain import build
from isotrain.config.compose import compose
from isotrain.data import as_data, stream
from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks
from tests.checkpoint.lives import assert_bit_for_bit, layout
from tests.harness import curve, isotrain, summary
from tests.research import research


def point(number):
    x = torch.randn(4, generator=torch.Generator().manual_seed(number))
    return {"x": x + 0.01 * torch.randn(4), "y": x.sin().sum(), "number": number}


class Plain(torch.utils.data.IterableDataset):
    """Shuffles through a buffer, with the global generator."""

    def __init__(self, size=10**9):
        self.size = size

    def __iter__(self):
        waiting = []
        for number in range(self.size):
            waiting.append(number)
            if len(waiting) == 5:
                yield point(waiting.pop(random.randrange(5)))
        yield from map(point, waiting)


class Stateful(torch.utils.data.IterableDataset):
    """It goes on from where it is, so only its state takes it back to the start."""

    state_dict_is_whole = True

    def __init__(self):
        self.done = self.read = 0

    def __iter__(self):
        while True:
            self.done, self.read = self.done + 1, self.read + 1
            yield point(self.done + int(os.environ.get("SHIFT", 0)) * (self.done > 70))

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Buffered(Stateful):
    """Each fortieth sample waits in a buffer, of which its state knows nothing."""

    def __iter__(self):
        waiting = point(0)
        for sample in super().__iter__():
            if sample["number"] % 40 == 0:
                sample, waiting = waiting, sample
            yield sample


def plain(size):
    return Plain(size), Plain(7)


def from_hub(shuffle):
    import datasets

    rows = datasets.Dataset.from_dict({"x": [[n, 1.0] for n in range(500)], "number": range(500)})
    ordered = rows.to_iterable_dataset(num_shards=4)
    if not shuffle:
        return ordered.map(dict)
    rare = ordered.shuffle(seed=0, buffer_size=50)
    return datasets.interleave_datasets([ordered, rare], [0.97, 0.03], seed=1)


def streaming(target, *overrides):
    return research("Stoppable", f"data._target_={__name__}.{target}", *overrides, dropout=0.1)


def numbers(config, data, first, bookmark=None, count=3):
    batches = build.batches(config, data, Ranks.alone(), range(first, 99), bookmark)
    drawn = [[n for m in next(batches) for n in m.batch["number"].tolist()] for _ in range(count)]
    return drawn, batches.bookmark()


def test_one_curve_on_any_layout_after_a_stop_and_to_an_early_end(tmp_path):
    train = ["train", *streaming("plain", "+data.size=48", "exact=true", "device=cpu")]
    assert "ended after 5 of 6 updates" in isotrain(*train, f"run_dir={tmp_path}/one")
    assert summary(tmp_path / "one")["stopped_early"] and 5 in curve(tmp_path / "one", "val/loss")
    train.append(f"run_dir={tmp_path}/moved")
    isotrain(*train, *layout("zero3", 3), env={"STOP_AT": "2"}, code=128 + signal.SIGUSR1)
    assert "no state_dict_is_whole. Reading 22 samples" in isotrain(*train, *layout("ddp", 2))
    assert_bit_for_bit(tmp_path / "moved", tmp_path / "one")
    assert "its stream has ended" in isotrain(*train)


def test_a_state_dict_spares_the_reading_and_a_changed_stream_is_noticed(monkeypatch):
    config = compose(streaming("Stateful"))
    data = build.data(config)
    drawn, bookmark = numbers(config, data, 0, count=10)
    assert sum(drawn, []) == list(range(1, 111))  # noqa: RUF017
    data.train.source.read = 0
    assert numbers(config, data, 9, bookmark, count=1)[0] == drawn[9:]
    assert data.train.source.read == 11
    monkeypatch.setenv("SHIFT", "1")
    with pytest.raises(UserError, match="Sample 99 of the stream has changed"):
        numbers(config, data, 9, bookmark)


@pytest.mark.parametrize("shuffle", [False, True])
def test_hugging_faces_streams_go_on_where_they_were(shuffle, caplog):
    pytest.importorskip("datasets")
    caplog.set_level("INFO", "isotrain")
    config = compose(streaming("from_hub", f"+data.shuffle={shuffle}"))
    unbroken = numbers(config, build.data(config), 0, count=20)[0]
    bookmark = numbers(config, build.data(config), 0, count=9)[1]
    assert numbers(config, build.data(config), 8, bookmark, count=12)[0] == unbroken[8:]
    assert ("Reading" in caplog.text) == shuffle


def test_a_state_dict_is_trusted_only_where_it_is_declared_whole(monkeypatch):
    monkeypatch.delattr(Stateful, "state_dict_is_whole")
    config = compose(streaming("Buffered"))
    unbroken = numbers(config, build.data(config), 0, count=9)[0]
    bookmark = numbers(config, build.data(config), 0, count=5)[1]
    assert numbers(config, build.data(config), 4, bookmark, count=5)[0] == unbroken[4:]


def test_an_endless_validation_stream_is_refused_by_its_bytes(monkeypatch):
    monkeypatch.setattr(stream, "MOST_HELD_BYTES", 10_000)
    endless = as_data((Plain(), source := Stateful())).val
    with pytest.raises(UserError, match=r"held in memory.*trainer\.eval_samples"):
        endless.held(None, "validation")
    assert source.done < 500 and len(endless.held(700, "validation")) == 700


class Unseeded(Plain):
    def __iter__(self):
        return iter([random.SystemRandom().random() for _ in range(3)])


def test_mistakes(tmp_path):
    with pytest.raises(UserError, match="same samples whenever it is read"):
        as_data(Unseeded())
    with pytest.raises(UserError, match="folds cannot cut a stream"):
        as_data(Plain(), folds=3)
    assert "no trainer.epochs" in isotrain("train", *streaming("Plain", "trainer.epochs=1"), code=1)


@pytest.mark.slow
def test_verify_plan_and_branch(tmp_path):
    overrides = streaming("Stateful", "trainer.max_steps=300", "scheduler.warmup_steps=1")
    verified = isotrain("verify", *overrides, timeout=300)
    skipped = [int(n.replace(",", "")) for n in re.findall(r"Reading ([\d,]+) samples", verified)]
    assert "does not change" in verified and max(skipped) < stream.HEAD  # it never reads far ahead
    assert "cannot be traced" not in isotrain("plan", *overrides)
    isotrain("train", *streaming("Stateful", "checkpoint.keep_every=3"), f"run_dir={tmp_path}/a")
    output = isotrain("branch", tmp_path / "a", "--checkpoint", "3", f"run_dir={tmp_path}/b")
    assert "Reading" not in output
    assert_bit_for_bit(tmp_path / "b", tmp_path / "a")
