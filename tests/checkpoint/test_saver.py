"""What a run keeps, which weights are its result, and what a branch takes from its parent."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

from isotrain.checkpoint import Checkpoints, export, find_checkpoint, loop_state, read_meta
from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks
from isotrain.runs.folder import RunFolder
from isotrain.runs.weights import initial_weights, select_weights
from isotrain.zero.store.files import Reader
from tests.checkpoint.lives import saved_steps, weights
from tests.harness import isotrain, summary
from tests.steering.models import steered
from tests.zero.cuts import assert_identical, make_state

HIGHEST_AT_2 = ["checkpoint.monitor=val/accuracy", "trainer.eval_every=1", "checkpoint.keep=1"]
SCRIPTED = ["train", *steered("Scripted", *HIGHEST_AT_2)]


def stored(run, step, tmp_path):
    export(select_weights(RunFolder(run), step).source, tmp_path / "stored.safetensors", False)
    return load_file(tmp_path / "stored.safetensors")


def test_after_early_stopping_the_best_weights_are_the_result(tmp_path):
    isotrain(*SCRIPTED, "trainer.patience=2", f"run_dir={(run := tmp_path / 'run')}")
    assert [summary(run)[key] for key in ("step", "best_step", "final_step")] == [4, 2, 2]
    assert_identical(weights(run), stored(run, 2, tmp_path))
    chosen = [select_weights(RunFolder(run), which) for which in (None, "best", "last")]
    assert [(one.step, one.final) for one in chosen] == [(2, True), (2, True), (4, False)]
    assert initial_weights(run) == chosen[0].source
    shutil.rmtree(run / "checkpoints")
    for which in (None, "best", 2):
        assert select_weights(RunFolder(run), which).source == run / "model.safetensors"
    with pytest.raises(UserError, match="has no checkpoint"):
        select_weights(RunFolder(run), "last")


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    run = tmp_path_factory.mktemp("parent")
    rules = "param_groups=[{match:blocks.0,freeze:true},{match:blocks.1,eps:1e-8}]"
    keys = [key for key in SCRIPTED if not key.startswith("optimizer")]
    command = [*keys, rules, "optimizer.weight_decay=0", "trainer.ema_decay=0.5", f"run_dir={run}"]
    isotrain(*command, "checkpoint.keep_every=4", "trainer.pause_at=5")
    isotrain(*command)
    return run


def test_milestones_stay_without_keep_every(parent):
    assert saved_steps(parent) == [2, 4, 6]


@pytest.mark.parametrize(
    ("rules", "moved"),
    [
        ("{match:blocks.0,freeze:true},{match:blocks.1,eps:1e9}", {"head"}),
        ("{match:head,freeze:true}", {"blocks.0", "blocks.1"}),
    ],
)
def test_a_branch_follows_its_own_rules_and_has_its_own_best(parent, tmp_path, rules, moved):
    run = tmp_path / "branch"
    layout = ["sharding=zero", "num_processes=2"] * ("eps" not in rules)
    isotrain(
        "branch", parent, "--checkpoint=4", f"param_groups=[{rules}]", *layout, f"run_dir={run}"
    )
    before, after = stored(parent, 4, tmp_path), stored(run, 6, tmp_path)
    changed = (name for name in after if not torch.allclose(after[name], before[name], atol=1e-7))
    assert {name[:8] if "blocks" in name else "head" for name in changed} == moved
    assert select_weights(RunFolder(run), "best").step == summary(run)["best_step"] == 4


def test_the_loops_state_comes_back_as_it_was(tmp_path):
    values = {"n": 3, "seen": [1.5, math.inf, "é"], "by": {1: (torch.arange(3), None)}}
    meta = {"loop": loop_state.pack(values, Ranks.alone())}
    Checkpoints(tmp_path, 1).save(1, make_state(torch.optim.SGD), meta)
    checkpoint = find_checkpoint(tmp_path)
    assert repr(loop_state.read(checkpoint, torch.device("cpu"))) == repr(values)
    assert read_meta(checkpoint) == {"step": 1}


def test_a_loops_state_that_would_not_come_back_is_refused():
    ranks = Ranks.alone()
    with pytest.raises(UserError, match=r"state\['seen'\] cannot be saved"):
        loop_state.pack({"seen": [{1}]}, ranks)
    ranks.gather = lambda digests: [digests, digests | {"mine": "another rank's"}]
    with pytest.raises(UserError, match=r"state\['mine'\] differs between the ranks"):
        loop_state.pack({"n": 1, "mine": torch.ones(2)}, ranks)


def test_a_file_larger_than_memory_is_read_in_parts(tmp_path):
    size = 2**40  # of a sparse file
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with (file := tmp_path / "large.safetensors").open("wb") as opened:
        opened.write(len(header).to_bytes(8, "little") + header)
        opened.seek(size - 3, 1)
        opened.write(bytes([1, 2, 3]))
    assert Reader(file).fill("w", torch.ones(4), size - 4).tolist() == [0, 1, 2, 3]
    file.unlink()
