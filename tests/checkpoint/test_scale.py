"""Saves in the background, on many ranks, and of mostly frozen models."""

import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from isotrain import checkpoint
from isotrain.checkpoint.weights import load_plain, plain_state
from isotrain.errors import UserError
from isotrain.zero import Shard, store
from isotrain.zero.store import files, saving
from tests.checkpoint.lives import (
    TRAIN,
    assert_bit_for_bit,
    layout,
    paused_before,
    saved_steps,
    stop_after,
)
from tests.harness import isotrain, on_ranks

BACKGROUND = "checkpoint.background=true"


def test_a_background_save_holds_the_weights_of_its_moment(tmp_path):
    model, release, write = nn.Linear(3, 3), threading.Event(), files.write_tensors
    before = model.weight.detach().clone()
    checkpoints = checkpoint.Checkpoints(tmp_path, keep=1, background=True)
    with mock.patch.object(files, "write_tensors", lambda *a: release.wait(30) and write(*a)):
        checkpoints.save(1, plain_state(model), {})
        model.weight.data += 1
        assert checkpoint.find_checkpoint(tmp_path) is None
        release.set()
        checkpoints.wait()
    load_plain(checkpoint.find_checkpoint(tmp_path), model)
    assert torch.equal(model.weight, before)


@pytest.mark.slow
def test_background_saves_survive_a_kill_a_signal_and_a_full_disk(tmp_path):
    train = [*TRAIN, "exact=true", "trainer.max_steps=9", "trainer.eval_every=9"]
    isotrain(*train, f"run_dir={tmp_path}/unbroken")
    train += [BACKGROUND, f"run_dir={(run := tmp_path / 'run')}"]
    life = paused_before(3, tmp_path / "pause", *train, *layout("zero2", 2))
    life.until(lambda: (run / "checkpoints/step-00000002").exists())  # with no word from training
    life.kill()
    life.wait()
    output = isotrain(*train, *layout("zero3", 2), env={"AT_UPDATE_3": "fill the disk"}, code=1)
    assert "Rank 1 could not save" in output and saved_steps(run) == [2]
    stop_after(5, *train, *layout("ddp", 2))
    assert saved_steps(run) == [4, 5]
    isotrain(*train)
    assert_bit_for_bit(run, tmp_path / "unbroken")


def bytes_exchanged(folder, tensors):
    model, sent = nn.ParameterList(torch.zeros(2) for _ in range(tensors)), []
    with (
        mock.patch.object(dist, "all_gather_object", side_effect=AssertionError),
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
        mock.patch.object(dist, "broadcast_object_list", wraps=dist.broadcast_object_list) as cast,
    ):
        store.save(folder / str(tensors), plain_state(model), {})
    sent += [call.args[0].nbytes for call in reduce.call_args_list]
    return sum(sent) + sum(len(repr(call.args[0])) for call in cast.call_args_list)


def small_and_large(folder):
    return bytes_exchanged(folder, 2), bytes_exchanged(folder, 500)


def test_no_list_of_pieces_travels_between_ranks(tmp_path):
    for small, large in on_ranks(small_and_large, 2, tmp_path):
        assert 0 < small == large < 300


def test_1024_simulated_ranks_write_listings_whose_total_is_linear(tmp_path):
    model, totals = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(4))), {}
    for size in (64, 1024):
        (partial := tmp_path / f"{size}.partial").mkdir()
        with mock.patch.object(os, "fsync"):
            for rank in range(size):
                shards = [
                    Shard(name, (32, 32), rank * 1024 // size, p.detach().view(size, -1)[rank])
                    for name, p in model.named_parameters()
                ]
                share = store.Share(store.State(model, None, shards), {}, rank, size)
                saving.write_share(partial, share, rank)
        totals[size] = sum(file.stat().st_size for file in partial.glob("*.listing"))
        saving.commit(partial, tmp_path / str(size), size)
    assert 15 < totals[1024] / totals[64] < 17
    stored = files.Reader(tmp_path / "1024").whole("model/3.weight")
    assert torch.equal(stored, model[3].weight)


def test_frozen_weights_are_stored_once_and_checked(tmp_path):
    train = [*TRAIN, "exact=true", "param_groups=[{match:blocks,freeze:true}]", "model.layers=3"]
    isotrain(*train, "checkpoint.keep=3", f"run_dir={(one := tmp_path / 'one')}")
    (frozen,) = one.glob("checkpoints/frozen/*")
    assert frozen.stat().st_size > 4 * 3 * 12 * 16**2
    for file in one.glob("checkpoints/step-*/*.safetensors"):
        assert b"model/blocks" not in file.read_bytes()

    # A branch has a copy of its own, which goes once another layout has written other shards.
    branch = ["branch", one, "--checkpoint", "4", f"run_dir={(two := tmp_path / 'two')}"]
    isotrain(*branch, *layout("zero3", 2), "checkpoint.keep=1", BACKGROUND)
    assert_bit_for_bit(two, one)
    assert len(list(two.glob("checkpoints/frozen/*"))) == 2

    frozen.write_bytes(frozen.read_bytes()[:-1] + b"!")
    with pytest.raises(UserError, match=f"{frozen.name} fails its checksum"):
        checkpoint.find_checkpoint(one)
