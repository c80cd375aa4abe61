import os
import shutil
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn

from isotrain.checkpoint import (
    Checkpoints,
    State,
    export,
    find_checkpoint,
    find_weights,
    load,
    load_weights,
    read_meta,
)
from isotrain.errors import UserError
from isotrain.zero.store.files import Reader
from tests.zero.cuts import Awkward, assert_identical, cut, flip_bit, make_state, train

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.fixture
def saved(tmp_path):
    state = train(make_state(torch.optim.AdamW, "flat"), range(2))
    state.optimizer.param_groups[0]["counter"] = 2
    Checkpoints(tmp_path / "run", keep=1).save(2, state, {})
    return state, find_checkpoint(tmp_path / "run")


def averaged(state):
    weights = state.model.state_dict()
    weights |= {shard.name: shard.values.view(shard.shape) for shard in state.averages}
    return weights | {"head.weight": weights["embedding.weight"]}


def test_a_resume_keeps_the_schedules_rate_and_restores_the_optimizers_counters(saved):
    state = make_state(lambda groups: torch.optim.AdamW(groups, lr=0.5))
    load(saved[1], state)
    assert [state.optimizer.param_groups[0][key] for key in ("lr", "counter")] == [0.5, 2]


@pytest.mark.parametrize("prefer_average", [False, True])
def test_an_export_loads_strictly_into_the_plain_model(tmp_path, saved, prefer_average):
    state, checkpoint = saved
    export(checkpoint, file := tmp_path / "new folder/model.safetensors", prefer_average)
    model = Awkward(seed=1)
    model.load_state_dict(load_file(file))
    expected = averaged(state) if prefer_average else state.model.state_dict()
    assert_identical(model.state_dict(), expected)


def test_an_export_holds_one_tensor_at_a_time(tmp_path, saved):
    read, whole = [], Reader.whole

    def watched(reader, key):
        assert all(storage() is None for storage in read)
        tensor = whole(reader, key)
        read.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    with mock.patch.object(Reader, "whole", watched):
        export(saved[1], tmp_path / "model.safetensors")
    assert len(read) == len(saved[0].model.state_dict())


def test_a_failed_export_leaves_the_old_file(tmp_path, saved):
    (file := tmp_path / "model.safetensors").write_text("old")
    full = OSError(28, os.strerror(28))
    with mock.patch("os.fsync", side_effect=full), pytest.raises(UserError, match="No space left"):
        export(saved[1], file)
    assert file.read_text() == "old" and len(list(tmp_path.iterdir())) == 2
    with pytest.raises(UserError, match="inside the checkpoint"):
        export(saved[1], saved[1] / "rank-00000.safetensors")


def test_weights_come_from_a_moved_run_a_checkpoint_a_file_or_its_folder(tmp_path, saved):
    export(saved[1], file := tmp_path / "exported/model.safetensors")
    run_dir = shutil.move(tmp_path / "run", tmp_path / "moved [é]")
    for source in (run_dir, find_checkpoint(run_dir), file, file.parent):
        state = make_state(torch.optim.AdamW, "rows", seed=1)
        load_weights(find_weights(source), state)
        assert_identical(state.model.state_dict(), averaged(saved[0]))
        assert_identical(averaged(state), averaged(saved[0]))
        assert not state.optimizer.state


def test_a_file_may_hold_a_tied_weight_once_and_in_another_dtype(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = model[0].weight
        return model

    source, model = tied().bfloat16(), tied()
    save_model(source, tmp_path / "hub.safetensors")
    load_weights(tmp_path / "hub.safetensors", State(model, None, cut(model, "flat")))
    assert_identical(model.state_dict(), source.float().state_dict())


def test_weights_that_do_not_fit_are_named(tmp_path):
    model = nn.Linear(2, 3)
    save_file({"weight": torch.ones(2, 3), "gain": torch.ones(1)}, file := tmp_path / "file")
    with pytest.raises(UserError) as caught:
        load_weights(file, State(model, None, cut(model, "whole")))
    assert str(caught.value).endswith(
        "missing: bias; not in the model: gain; "
        "of another shape: weight ([2, 3], the model has [3, 2])."
    )


def test_a_bad_source_is_refused(tmp_path, saved):
    torch.save({}, tmp_path / "pickled.pt")
    flip_bit(saved[1] / "rank-00000.safetensors")
    for source, message in [
        (tmp_path / "nowhere", "does not exist"),
        (tmp_path, "holds neither a checkpoint nor model.safetensors"),
        (tmp_path / "pickled.pt", "holds no state_dict"),
        (saved[1], "fails its checksum"),
    ]:
        with pytest.raises(UserError, match=message):
            load_weights(find_weights(source), saved[0])


def test_format_1_still_opens(tmp_path):
    """Users have files like these. If this fails, mend the code: never write the fixture again."""
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3, bias=False))
    model[2].weight = model[0].weight
    shards = cut(model, "whole")
    optimizer = torch.optim.AdamW([shard.values for shard in shards])
    load(checkpoint := find_checkpoint(FORMAT_1), State(model, optimizer, shards))
    meta = read_meta(checkpoint)
    assert meta.pop("metrics") == {"val/loss": 1.5}
    assert meta == {"step": 3, "pair": (1, float("inf")), "by": {1: None}}
    counting = torch.arange(9.0).view(3, 3)
    assert_identical(model[2].weight.detach(), counting)
    assert_identical(model[1].running_mean, torch.tensor([7.0, 8.0, 9.0]))
    assert_identical(
        optimizer.state[shards[0].values],
        {"step": torch.tensor(3.0), "exp_avg": -counting, "exp_avg_sq": counting.bfloat16()},
    )
    export(checkpoint, tmp_path / "model.safetensors")
    assert_identical(load_file(tmp_path / "model.safetensors")["2.weight"], counting / 2)
