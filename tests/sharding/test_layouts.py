"""Groups of ranks and the overlapped gather change neither a run's curve nor its checkpoints."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks
from isotrain.sharding.fsdp import Fsdp
from tests.checkpoint.lives import TRAIN, layout, stop_after
from tests.harness import assert_same_curves, curve, isotrain, on_ranks
from tests.zero.awkward import WIDTH
from tests.zero.pair import close
from tests.zero.test_paths import Routed

GROUPS, OVERLAP = "sharding.group_size=2", "sharding.overlap=true"


@pytest.mark.slow
def test_a_run_moves_between_layouts_with_groups_and_overlap(tmp_path):
    train, run = [*TRAIN, "trainer.watch_every=1"], f"run_dir={tmp_path}/moved"
    isotrain(*train, *layout("ddp", 1), f"run_dir={tmp_path}/plain")
    stop_after(2, *train, *layout("zero2", 4), GROUPS, OVERLAP, run)
    stop_after(4, *train, *layout("fsdp", 4), GROUPS, run)
    isotrain(*train, *layout("zero3", 2), OVERLAP, run)
    assert_same_curves(tmp_path / "moved", tmp_path / "plain")
    for name in ("weight_norm/embedding.weight", "grad_norm/embedding.weight"):
        expected = curve(tmp_path / "plain", name)
        assert expected and curve(tmp_path / "moved", name) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sharding.group_size=1", "exact=true"], "exact=true with sharding.group_size"),
        (["sharding.group_size=2"], "group_size=2 does not divide the 3 processes"),
    ],
)
def test_groups_that_are_refused(overrides, message):
    assert message in isotrain(*TRAIN, *layout("zero2", 3), *overrides, code=1)


def under_fsdp(path, depth):
    ranks = Ranks.alone()
    ranks.rank, ranks.size, ranks._names = dist.get_rank(), 2, []
    ranks.group = dist.new_group(backend="gloo")
    torch.manual_seed(0)
    model, factory = Routed(path, depth), functools.partial(torch.optim.SGD, lr=0.1)
    return Fsdp(model, factory, [{"params": [*model.parameters()]}], ranks, None, None)


def rounds_and_paths():
    x, rounds = torch.ones(WIDTH), []
    for depth in (2, 6):
        sharded = under_fsdp("straight", depth)
        sharded.model(x).backward()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as asked:
            loss = sharded.model(x)
            assert type(sharded.model.head.weight) is torch.nn.Parameter  # still gathered
            loss.backward()
        rounds.append(asked.call_count)
    assert rounds == [1, 1]

    sharded = under_fsdp("shuffled", 4)
    torch.manual_seed(0)
    plain = Routed("shuffled", 4)
    for route in range(6):  # another path each time, but the same on all ranks
        close(loss := sharded.model(x, route), plain(x, route))
        loss.backward()

    for other, blocks in [([0, 2], "blocks.1 and blocks.2"), ([0, 1], "blocks.2 and none")]:
        sharded = under_fsdp("straight", 3)
        sharded.model(x).backward()
        if dist.get_rank():
            sharded.model.path = lambda *_, other=other: other
        with pytest.raises(UserError, match=rf"different blocks \({blocks}\)"):
            sharded.model(x)


def test_fsdp_asks_once_in_a_pass_and_still_refuses_different_paths():
    on_ranks(rounds_and_paths, 2)
