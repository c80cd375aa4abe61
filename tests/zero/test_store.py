import errno
import itertools
import json
import math
import os
import re
import resource
import signal
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn, optim

from isotrain.optim.eight_bit import AdamW8bit
from isotrain.optim.muon import Muon
from isotrain.zero import store
from isotrain.zero.shard import Shard
from isotrain.zero.store import State, StoreError
from isotrain.zero.store import files as store_files
from tests.harness import needs_gpu, on_ranks
from tests.zero.cuts import (
    assert_identical,
    contents,
    cut,
    flip_bit,
    make_state,
    part,
    survives,
    train,
)


class Odd(optim.Optimizer):
    """A user's optimizer, with every kind of state that is not shaped like the parameter."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "count": 0, "shape": torch.tanh})

    def step(self):
        self.state["total"] = self.state.get("total", 0) + 1
        for group in self.param_groups:
            group["count"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p] or {"best": math.inf, "unset": None, "past": [], "by": {}}
                state["past"].append((p.grad.sum().half(), group["count"]))
                state["by"][self.state["total"]] = p.grad.bfloat16()
                self.state[p] = state
                p -= 0.1 * group["shape"](sum(total * count for total, count in state["past"]))
                p -= 0.1 * sum(key * grad for key, grad in state["by"].items())


ELEMENTWISE = {
    "adamw": optim.AdamW,
    "fused adam": partial(optim.Adam, amsgrad=True, fused=True),
    "sgd": partial(optim.SGD, momentum=0.9),
    "adagrad": partial(optim.Adagrad, initial_accumulator_value=0.5),
    "nadam": optim.NAdam,
    "asgd": optim.ASGD,
}
WHOLE = {"adafactor": optim.Adafactor, "muon": partial(Muon, lr=0.01), "odd": Odd}
BUILD = {**ELEMENTWISE, **WHOLE, "8-bit": AdamW8bit}


def travel(root, names):
    """Save from each cut on three ranks; load into another (AdamW: each) on two, and on one."""
    rank = dist.get_rank()
    pair, alone = dist.new_group([0, 1]), dist.new_group([2])
    group, place = (pair, (rank, 2)) if rank < 2 else (alone, (0, 1))
    for name in names:
        build = BUILD[name]
        cuts = ["replicated", "whole"] + (["flat", "rows"] if name in ELEMENTWISE else [])
        plain = dict(train(make_state(build), range(4)).model.named_parameters())
        for index, before in enumerate(cuts):
            saved = root / f"{name} {before}"
            store.save(saved, train(make_state(build, before, rank, 3), range(2)), {})
            for after in cuts if name == "adamw" else [cuts[index - 1]]:
                state = make_state(build, after, *place, seed=1)
                store.load(saved, state, group)
                store.save(again := root / f"again {place[1]}", state, {}, group)
                (described, tensors), expected = contents(again), contents(saved)
                assert described == expected[0], (name, before, after)
                assert_identical(tensors, expected[1])
                for shard in train(state, range(2, 4)).shards:
                    torch.testing.assert_close(shard.values, part(plain[shard.name], shard))


def test_state_travels_exactly_between_any_cuts_and_trains_on_as_plain_torch(tmp_path):
    on_ranks(travel, 3, tmp_path, [*ELEMENTWISE, *WHOLE])


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
def test_8bit_state_travels(tmp_path):
    on_ranks(travel, 3, tmp_path, ["8-bit"])
    tensors = contents(tmp_path / "8-bit whole")[1]
    assert tensors["optimizer/embedding.weight/state1"].dtype == torch.uint8


@pytest.mark.parametrize("name", ["adamw", "nadam", "asgd", "adafactor"])
def test_loaded_state_has_the_shapes_strides_and_dtypes_that_torch_gives_it(tmp_path, name):
    store.save(tmp_path / "c", train(make_state(BUILD[name]), range(3)), {})
    for how in ["whole", "flat"] if name in ELEMENTWISE else ["whole"]:
        loaded, native = make_state(BUILD[name], how), train(make_state(BUILD[name], how), range(3))
        store.load(tmp_path / "c", loaded)
        actual, expected = (state.optimizer.state_dict()["state"] for state in (loaded, native))
        torch.testing.assert_close(actual, expected, check_stride=True)


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}])
def test_state_moves_between_host_and_gpu(tmp_path, options):
    store.save(tmp_path / "host", train(make_state(optim.AdamW), range(3)), {})
    build = partial(optim.AdamW, **options)
    loaded, native = (make_state(build, device="cuda") for _ in range(2))
    store.load(tmp_path / "host", loaded)
    states = (state.optimizer.state_dict()["state"] for state in (loaded, train(native, range(3))))
    torch.testing.assert_close(*states)
    store.save(tmp_path / "gpu", loaded, {})
    assert_identical(contents(tmp_path / "gpu")[1], contents(tmp_path / "host")[1])


def test_options_buffers_and_meta_come_back_and_later_state_is_dropped(tmp_path):
    saved = train(make_state(optim.AdamW), range(2))
    schedule = optim.lr_scheduler.MultiStepLR(saved.optimizer, [1, 5])
    saved.optimizer.param_groups[1].update(lr=0.25, betas=(0.5, 0.75))
    meta = {"schedule": schedule.state_dict(), "odd": {"$tensor": "x", "a/b": -math.inf}}
    store.save(tmp_path / "c", saved, meta | {"rng": torch.get_rng_state()})
    generator = torch.get_rng_state()

    state = train(make_state(partial(optim.AdamW, fused=True), seed=1), range(5))
    loaded = store.load(tmp_path / "c", state)
    assert torch.equal(loaded.pop("rng"), generator) and loaded == meta
    assert_identical(state.model.state_dict(), saved.model.state_dict())
    assert_identical([s.values for s in state.averages], [s.values for s in saved.averages])
    assert not torch.equal(state.model.scratch, saved.model.scratch)
    group = state.optimizer.param_groups[1]
    assert (group["lr"], group["betas"], group["fused"]) == (0.25, (0.5, 0.75), True)
    assert len(state.optimizer.state) == len(saved.optimizer.state)
    json.loads((tmp_path / "c/manifest.json").read_text(), parse_constant=pytest.fail)


class Counting(nn.Module):
    def __init__(self, seen):
        super().__init__()
        self.seen, self.phase = seen, nn.Parameter(torch.randn(3, dtype=torch.complex64))

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def test_extra_state_and_complex_weights_come_back(tmp_path):
    saved, loaded = nn.Sequential(Counting(7)), nn.Sequential(Counting(0))
    store.save(tmp_path / "c", State(saved, None, cut(saved, "flat")), {})
    store.load(tmp_path / "c", State(loaded, None, cut(loaded, "whole")))
    assert loaded[0].seen == 7 and torch.equal(loaded[0].phase, saved[0].phase)


def share_out(root):
    rank, model = dist.get_rank(), nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))
    for how in ("replicated", "flat"):
        store.save(root / how, state := State(model, None, cut(model, how, rank, 3)), {})
    with mock.patch.object(Path, "open", autospec=True, side_effect=Path.open) as opening:
        store.load(root / "flat", state, verify=False)
    state_files = {call.args[0].name for call in opening.call_args_list} - {"manifest.json"}
    return sorted(state_files)


def test_each_rank_writes_its_share_and_opens_only_what_it_needs(tmp_path):
    opened = on_ranks(share_out, 3, tmp_path)
    assert opened == [[f"rank-0000{rank}.safetensors"] for rank in range(3)]
    files = map(load_file, (tmp_path / "replicated").glob("*.safetensors"))
    assert [sum(map(torch.numel, file.values())) for file in files] == [2 * 65 * 64] * 3


def refusal(action):
    with pytest.raises(StoreError) as caught:
        action()
    return str(caught.value).replace("/local", "")  # stands for the same path on another disk


def fail_on_one_rank(root):
    rank = dist.get_rank()
    state = train(make_state(optim.AdamW, "flat", rank, 2), range(2))
    save = partial(store.save, root / "c", state, {"version": "bad"})
    store.save(root / "c", state, {"version": "good"})
    messages = {}

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]) if rank else limits)
    messages["Rank 1 could not save the checkpoint .* File too large"] = refusal(save)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with mock.patch.object(store_files, "write_manifest", side_effect=full):
        messages["Rank 0 could not save .* the disk is full"] = refusal(save)

    elsewhere = root / ("local/c" if rank else "c")
    messages["Rank 1 does not see what rank 0 writes"] = refusal(
        partial(store.save, elsewhere, state, {})
    )
    messages["Rank 1 does not see .* all ranks share"] = refusal(
        partial(store.load, elsewhere, state)
    )

    lacking = State(state.model, None, state.shards[: None if rank else -1])
    messages["shards of model/norm.bias do not add up"] = refusal(
        partial(store.save, root / "c", lacking, {})
    )
    assert store.load(root / "c", state) == {"version": "good"}
    assert [path.name for path in root.iterdir()] == ["c"]

    if rank:
        flip_bit(root / "c/rank-00001.safetensors")
    messages["rank-00001.safetensors fails its checksum"] = refusal(
        partial(store.load, root / "c", state)
    )
    return messages


def test_a_failure_on_one_rank_is_the_same_error_on_all_and_spares_the_old_checkpoint(tmp_path):
    first, second = on_ranks(fail_on_one_rank, 2, tmp_path)
    assert first == second
    for pattern, message in first.items():
        assert re.search(pattern, message), message


def test_every_flipped_bit_in_a_manifest_is_noticed(tmp_path):
    model = nn.Linear(2, 1)
    store.save(tmp_path / "c", State(model, None, cut(model, "whole")), {"step": 10})
    manifest = tmp_path / "c/manifest.json"
    for position in range(manifest.stat().st_size):
        flip_bit(manifest, position)
        with pytest.raises(store_files.Damaged):
            store_files.verify(tmp_path / "c")
        flip_bit(manifest, position)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), indent=2), newline="\r\n")
    store_files.verify(tmp_path / "c")


def test_a_replacement_that_stops_at_any_call_leaves_the_old_or_the_new(tmp_path):
    old, new = make_state(optim.SGD, seed=0), make_state(optim.SGD, seed=1)
    outcomes = []
    for allowed in itertools.count():
        store.save(tmp_path / "c", old, {"seed": 0})
        assert len(list(tmp_path.rglob("*"))) == 3
        finished = survives(allowed, lambda: store.save(tmp_path / "c", new, {"seed": 1}))
        state = make_state(optim.SGD, seed=2)
        outcomes.append(store.load(tmp_path / "c", state)["seed"])
        assert_identical(state.model.state_dict(), (old, new)[outcomes[-1]].model.state_dict())
        if finished:
            break
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_what_does_not_fit_is_refused_and_nothing_changes(tmp_path):
    store.save(tmp_path / "c", train(make_state(optim.AdamW), range(2)), {})
    state = make_state(optim.SGD, seed=1)
    with pytest.raises(StoreError, match=r"AdamW with 2 parameter group.*SGD with 2"):
        store.load(tmp_path / "c", state)
    assert_identical(state.model.state_dict(), make_state(optim.SGD, seed=1).model.state_dict())
    with pytest.raises(StoreError, match="no checkpoint folder"):
        store.load(tmp_path / "nowhere", state)


def test_what_cannot_be_stored_is_refused_by_name(tmp_path):
    state = make_state(optim.SGD)
    with pytest.raises(StoreError, match=r"meta/paths/0, a PosixPath\. Nothing is pickled"):
        store.save(tmp_path / "c", state, {"paths": [tmp_path]})
    with pytest.raises(StoreError, match="cannot hold meta/sparse"):
        store.save(tmp_path / "c", state, {"sparse": torch.eye(2).to_sparse()})
    state.shards.pop(0)
    with pytest.raises(StoreError, match="No rank holds a shard of scalar"):
        store.save(tmp_path / "c", state, {})
    state.shards.append(Shard("scalar", (), 0, torch.zeros((), dtype=torch.complex128)))
    with pytest.raises(StoreError, match="cannot hold model/scalar"):
        store.save(tmp_path / "c", state, {})
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_folder_of_other_files_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(StoreError, match="holds files that are no checkpoint"):
        store.save(tmp_path, make_state(optim.SGD), {})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]
