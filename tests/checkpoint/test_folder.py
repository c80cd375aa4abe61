import itertools
import json
import math
import shutil

import pytest
import torch
import torch.distributed as dist

from isotrain.checkpoint import Checkpoints, find_checkpoint, load, read_meta, select_checkpoint
from isotrain.errors import UserError
from isotrain.zero.store.files import verify
from tests.checkpoint.lives import saved_steps, snapshot
from tests.harness import on_ranks
from tests.zero.cuts import flip_bit, make_state, survives

RANK_FILE = "rank-00000.safetensors"


def save(run_dir, losses, keep=9):
    checkpoints, state = Checkpoints(run_dir, keep), make_state(torch.optim.AdamW)
    for step, loss in losses.items():
        checkpoints.save(step, state, {"scale": 2.0 * step}, loss)


def at(run_dir, step):
    return run_dir / f"checkpoints/step-{step:08d}"


def test_the_newest_and_the_best_are_kept_across_lives(tmp_path):
    save(tmp_path, {1: math.nan, 2: 1.0, 3: 2.0}, keep=2)
    save(tmp_path, {4: None, 5: 1.5, 6: math.nan}, keep=2)
    assert saved_steps(tmp_path) == [2, 5, 6]
    chosen = [select_checkpoint(tmp_path, which) for which in ("best", "last", 5, "5")]
    assert chosen == [at(tmp_path, step) for step in (2, 6, 5, 5)]
    save(tmp_path, {7: 0.5}, keep=1)
    assert saved_steps(tmp_path) == [7]
    assert read_meta(find_checkpoint(tmp_path)) == {"step": 7, "scale": 14.0}


def test_a_checkpoint_that_is_not_there_is_refused_with_the_choices(tmp_path):
    assert find_checkpoint(tmp_path / "new") is None
    with pytest.raises(UserError, match="has no checkpoint"):
        select_checkpoint(tmp_path, "last")
    save(tmp_path, {1: None, 2: None})
    with pytest.raises(UserError, match="has a validation loss"):
        select_checkpoint(tmp_path, "best")
    for which in (3, "newest"):
        with pytest.raises(UserError, match="last, best, 1, 2"):
            select_checkpoint(tmp_path, which)


DAMAGE = {
    f"{RANK_FILE} fails its checksum": lambda path: flip_bit(path / RANK_FILE),
    f"{RANK_FILE} has 3 bytes": lambda path: (path / RANK_FILE).write_bytes(b"abc"),
    f"{RANK_FILE} is missing": lambda path: (path / RANK_FILE).unlink(),
    "manifest.json is missing": lambda path: (path / "manifest.json").unlink(),
    "manifest.json fails its checksum": lambda path: flip_bit(path / "manifest.json", -5),
    "manifest.json is not": lambda path: (path / "manifest.json").write_bytes(b"\xff[]"),
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_damage_is_named_and_passed_over_and_the_step_can_be_saved_again(tmp_path, caplog, fault):
    save(tmp_path, {1: 2.0, 2: 1.0})
    DAMAGE[fault](at(tmp_path, 2))
    before = snapshot(tmp_path)
    assert find_checkpoint(tmp_path) == select_checkpoint(tmp_path, "best") == at(tmp_path, 1)
    assert caplog.text.count(f"{at(tmp_path, 2)} is damaged: {fault}") == 2
    with pytest.raises(UserError, match=fault):
        select_checkpoint(tmp_path, 2)
    assert snapshot(tmp_path) == before
    save(tmp_path, {2: 1.0})
    assert find_checkpoint(tmp_path) == at(tmp_path, 2)
    assert len(list(at(tmp_path, 2).iterdir())) == 2


def test_when_all_are_damaged_each_is_named_and_nothing_is_deleted(tmp_path):
    save(tmp_path, {1: None, 2: None})
    for step in (1, 2):
        flip_bit(at(tmp_path, step) / RANK_FILE)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=r"(?s)Nothing was deleted.*step-00000002.*step-00000001"):
        find_checkpoint(tmp_path)
    assert snapshot(tmp_path) == before


def test_a_damaged_checkpoint_ahead_of_the_run_takes_no_whole_ones_place(tmp_path):
    save(tmp_path, {1: 3.0, 5: 0.1})
    flip_bit(at(tmp_path, 5) / RANK_FILE)
    save(tmp_path, {2: 1.0, 4: 2.0, 6: 2.0}, keep=2)
    assert saved_steps(tmp_path) == [2, 4, 6]


def test_a_partial_checkpoint_is_named_and_cleared_by_the_next_life(tmp_path, caplog):
    (tmp_path / "checkpoints/step-00000004.partial").mkdir(parents=True)
    assert find_checkpoint(tmp_path) is None
    assert "step-00000004.partial, a partial checkpoint" in caplog.text
    save(tmp_path, {3: None})
    assert saved_steps(tmp_path) == [3]


def test_a_newer_format_is_refused_and_not_passed_over_or_replaced(tmp_path):
    save(tmp_path, {1: None, 2: None})
    (at(tmp_path, 2) / "manifest.json").write_text(json.dumps({"format_version": 2}))
    for action in (find_checkpoint, lambda run_dir: save(run_dir, {2: None})):
        with pytest.raises(UserError, match="format version 2, which is newer than version 1"):
            action(tmp_path)


def test_a_kill_at_any_call_of_a_save_leaves_only_whole_checkpoints(tmp_path):
    save(tmp_path / "start", {1: None}, keep=1)
    state, newest = make_state(torch.optim.AdamW), []
    for allowed in itertools.count():
        run_dir = shutil.copytree(tmp_path / "start", tmp_path / str(allowed))
        checkpoints = Checkpoints(run_dir, keep=1)
        finished = survives(allowed, lambda c=checkpoints: c.save(2, state, {}, None))
        for path in run_dir.glob("checkpoints/step-????????"):
            verify(path)
        load(found := find_checkpoint(run_dir), state)
        newest.append(read_meta(found)["step"])
        save(run_dir, {3: None}, keep=1)
        assert saved_steps(run_dir) == [3]
        if finished:
            break
    assert newest == sorted(newest) and set(newest) == {1, 2}


def start_apart(root):
    with pytest.raises(UserError, match=r"Rank 1 does not see .* all ranks share"):
        Checkpoints(root / str(dist.get_rank()), keep=1, group=dist.group.WORLD)


def test_a_disk_that_is_not_shared_is_refused_before_training(tmp_path):
    (tmp_path / "1/checkpoints/probe.partial").mkdir(parents=True)
    on_ranks(start_apart, 2, tmp_path)
