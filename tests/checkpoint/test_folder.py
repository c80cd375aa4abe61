import fcntl
import itertools
import json
import shutil

import pytest
import torch
import torch.distributed as dist

from isotrain.checkpoint import (
    Checkpoints,
    find_checkpoint,
    folder,
    holding,
    load,
    read_meta,
    select_checkpoint,
)
from isotrain.errors import UserError
from isotrain.runs.folder import RunFolder
from isotrain.runs.weights import select_weights
from isotrain.zero.store.files import verify
from tests.checkpoint.lives import saved_steps, snapshot
from tests.harness import on_ranks
from tests.zero.cuts import flip_bit, make_state, survives

RANK_FILE = "rank-00000.safetensors"


def save(run_dir, steps, keep=9, best=None):
    checkpoints, state = Checkpoints(run_dir, keep), make_state(torch.optim.AdamW)
    for step in steps:
        checkpoints.save(step, state, {"monitor": {"best_step": best}}, staying=[best])


def at(run_dir, step):
    return run_dir / f"checkpoints/step-{step:08d}"


def test_the_newest_and_the_best_are_kept_across_lives(tmp_path):
    save(tmp_path, [1, 2, 3], keep=2, best=2)
    save(tmp_path, [4, 5, 6], keep=2, best=2)
    assert saved_steps(tmp_path) == [2, 5, 6]
    chosen = [select_checkpoint(tmp_path, which) for which in ("best", "last", 5, "5")]
    assert chosen == [at(tmp_path, step) for step in (2, 6, 5, 5)]
    save(tmp_path, [7], keep=1, best=3)
    assert saved_steps(tmp_path) == [7]
    assert read_meta(find_checkpoint(tmp_path)) == {"step": 7, "monitor": {"best_step": 3}}
    with pytest.raises(UserError, match="is 3, of which it has no checkpoint"):
        select_checkpoint(tmp_path, "best")


def test_a_checkpoint_stays_while_a_command_holds_it(tmp_path):
    save(tmp_path, [1], keep=1)
    with holding(tmp_path, "last"):
        save(tmp_path, [2], keep=1)
        weights = select_weights(RunFolder(tmp_path))
        save(tmp_path, [3, 4], keep=1)
        assert saved_steps(tmp_path) == [1, 2, 4] and weights.step == 2
    del weights
    save(tmp_path, [5], keep=1)
    assert saved_steps(tmp_path) == [5]


def test_a_checkpoint_that_goes_before_it_is_held_gives_way_to_the_next(tmp_path, monkeypatch):
    save(tmp_path, [1], keep=1)
    flock, pending = fcntl.flock, [2]

    def late(file, how):
        if pending:
            save(tmp_path, [pending.pop()], keep=1)
        flock(file, how)

    monkeypatch.setattr(fcntl, "flock", late)
    assert select_checkpoint(tmp_path, "last") == at(tmp_path, 2)


def test_a_branch_gets_the_best_checkpoint_so_far_if_it_asks_and_there_is_one(tmp_path):
    save(parent := tmp_path / "parent", [1, 2, 3], best=2)
    save(parent, [4], best=0)
    for step, with_best, copied in [(3, True, [2, 3]), (3, False, [3]), (4, True, [4])]:
        folder.copy_for_branch(at(parent, step), run := tmp_path / f"{step}{with_best}", with_best)
        assert saved_steps(run) == copied and find_checkpoint(run) == at(run, step)


def test_a_save_reads_one_manifest_however_many_are_kept(tmp_path, monkeypatch):
    state, read, real = make_state(torch.optim.AdamW), [], folder.read_manifest
    state.model.requires_grad_(False)
    monkeypatch.setattr(folder, "read_manifest", lambda path: read.append(path) or real(path))
    checkpoints = Checkpoints(tmp_path, keep=5)
    for step in range(1, 13):
        checkpoints.save(step, state, {}, staying=range(0, 13, 2))
    assert read == [at(tmp_path, step) for step in range(1, 13)]


def test_a_checkpoint_that_is_not_there_is_refused_with_the_choices(tmp_path):
    assert find_checkpoint(tmp_path / "new") is None
    with pytest.raises(UserError, match="has no checkpoint"):
        select_checkpoint(tmp_path, "last")
    save(tmp_path, [1, 2])
    with pytest.raises(UserError, match="has a validation loss"):
        select_checkpoint(tmp_path, "best")
    for which in (3, "newest"):
        with pytest.raises(UserError, match="last, best, 1, 2"):
            select_checkpoint(tmp_path, which)


def half_copy(path):
    (path / RANK_FILE).rename(path / f".{RANK_FILE}.x7Qa")
    (path / "manifest.json").write_text("")


DAMAGE = {
    f"{RANK_FILE} fails its checksum": lambda path: flip_bit(path / RANK_FILE),
    f"{RANK_FILE} has 3 bytes": lambda path: (path / RANK_FILE).write_bytes(b"abc"),
    f"{RANK_FILE} is missing": lambda path: (path / RANK_FILE).unlink(),
    "manifest.json is missing": lambda path: (path / "manifest.json").unlink(),
    "manifest.json fails its checksum": lambda path: flip_bit(path / "manifest.json", -5),
    "manifest.json is not": lambda path: (path / "manifest.json").write_bytes(b"\xff[]"),
    "manifest.json is not a": half_copy,
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_damage_is_named_and_passed_over_and_the_step_can_be_saved_again(tmp_path, caplog, fault):
    save(tmp_path, [1, 2])
    DAMAGE[fault](at(tmp_path, 2))
    before = snapshot(tmp_path)
    assert find_checkpoint(tmp_path) == at(tmp_path, 1)
    assert caplog.text.count(f"{at(tmp_path, 2)} is damaged: {fault}") == 1
    with pytest.raises(UserError, match=fault):
        select_checkpoint(tmp_path, 2)
    assert snapshot(tmp_path) == before
    save(tmp_path, [2])
    assert find_checkpoint(tmp_path) == at(tmp_path, 2)
    assert len(list(at(tmp_path, 2).iterdir())) == 2


def test_when_all_are_damaged_each_is_named_and_nothing_is_deleted(tmp_path):
    save(tmp_path, [1, 2])
    for step in (1, 2):
        flip_bit(at(tmp_path, step) / RANK_FILE)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=r"(?s)Nothing was deleted.*step-00000002.*step-00000001"):
        find_checkpoint(tmp_path)
    assert snapshot(tmp_path) == before


def test_a_damaged_checkpoint_ahead_of_the_run_takes_no_whole_ones_place(tmp_path):
    save(tmp_path, [1, 5])
    flip_bit(at(tmp_path, 5) / RANK_FILE)
    save(tmp_path, [2, 4, 6], keep=2)
    assert saved_steps(tmp_path) == [4, 6]


def test_a_partial_checkpoint_is_named_and_cleared_by_the_next_life(tmp_path, caplog):
    caplog.set_level("INFO", "isotrain")
    (tmp_path / "checkpoints/step-00000004.partial").mkdir(parents=True)
    assert find_checkpoint(tmp_path) is None
    assert "step-00000004.partial, a partial checkpoint" in caplog.text
    save(tmp_path, [3])
    assert saved_steps(tmp_path) == [3]


def test_a_newer_format_is_refused_and_not_passed_over_or_replaced(tmp_path):
    save(tmp_path, [1, 2])
    (at(tmp_path, 2) / "manifest.json").write_text(json.dumps({"format_version": 2}))
    for action in (find_checkpoint, lambda run_dir: save(run_dir, [2])):
        with pytest.raises(UserError, match="format version 2, which is newer than version 1"):
            action(tmp_path)


def test_a_kill_at_any_call_of_a_save_leaves_only_whole_checkpoints(tmp_path):
    save(tmp_path / "start", [1], keep=1)
    state, newest = make_state(torch.optim.AdamW), []
    for allowed in itertools.count():
        run_dir = shutil.copytree(tmp_path / "start", tmp_path / str(allowed))
        checkpoints = Checkpoints(run_dir, keep=1)
        finished = survives(allowed, lambda c=checkpoints: c.save(2, state, {}))
        for path in run_dir.glob("checkpoints/step-????????"):
            verify(path)
        load(found := find_checkpoint(run_dir), state)
        newest.append(read_meta(found)["step"])
        save(run_dir, [3], keep=1)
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
