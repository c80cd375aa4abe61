"""At stage 3 ranks may take different paths, and on a known path they seldom ask each other."""

import itertools
import random
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn

from isotrain.zero import peers, script
from tests.cases import call, cases_on_ranks
from tests.zero.awkward import WIDTH, Block, Plain
from tests.zero.pair import Pair, close
from tests.zero.rehearsal import rehearsed

PATHS = {
    "straight": lambda rng, depth: range(depth),
    "out of order": lambda rng, depth: [1, *reversed(range(depth)), 1],
    "layer drop": lambda rng, depth: [i for i in range(depth) if rng.random() < 0.7],
    "early exit": lambda rng, depth: range(rng.randrange(depth + 1)),
    "shuffled": lambda rng, depth: rng.choices(range(depth), k=rng.randrange(depth)),
}


class Routed(Plain):
    def __init__(self, path, depth=5):
        super().__init__()
        self.path, self.blocks = PATHS[path], nn.ModuleList(Block() for _ in range(depth))

    def body(self, x, route):
        for index in self.path(random.Random(route), len(self.blocks)):
            x = self.blocks[index](x)
        return x


def counting(calls):
    """Count what `Peers` sends. Each `maximum` is one round between the hosts."""

    def counted(name):
        real = getattr(peers.Peers, name)
        return lambda *args: calls.update([name]) or real(*args)

    names = ("maximum", "gather", "reduce")
    return mock.patch.multiple(peers.Peers, **{name: counted(name) for name in names})


def calls_in_an_update(path, depth, before=1, stage=3, **options):
    pair, calls = (
        Pair(lambda: Routed(path, depth), stage=stage, chunk_size="8KiB", **options),
        Counter(),
    )
    for _ in range(before + 1):
        calls.clear()
        with counting(calls):
            for _ in range(3):
                pair.backward()
            pair.update()
    pair.check()
    return calls


def rounds_do_not_grow_with_depth():
    for path in ("straight", "out of order"):
        shallow, deep = (calls_in_an_update(path, depth, guarded=False) for depth in (3, 12))
        assert shallow["maximum"] == deep["maximum"] == 4 * 4 + 3
    assert calls_in_an_update("straight", 12, stage=2, guarded=False)["maximum"] == 4 + 3
    assert calls_in_an_update("layer drop", 12, 2, guarded=False)["maximum"] == 4 * 4 + 3
    # One chunk for each block and one for the rest. A pass finds its first two blocks still there.
    straight = calls_in_an_update("straight", 12)
    assert (straight["reduce"], straight["gather"]) == (4 * 13, 12 + 7 * 10 + 1)


def a_block_that_is_no_longer_run_is_no_longer_gathered():
    pair, calls = Pair(lambda: Routed("straight"), stage=3, chunk_size="8KiB"), Counter()
    with mock.patch.object(script, "UNUSED_PASSES", 2):
        pair.update()
        pair.model.path = pair.plain.path = lambda rng, depth: [0, 4]
        for _ in range(4):
            pair.update()
    with counting(calls):
        pair.update()
    assert (calls["reduce"], calls["gather"]) == (3, 3)
    pair.check()


def each_rank_takes_its_own_path(path, options):
    pair = Pair(lambda: Routed(path), stage=3, **options)
    for _ in range(3):
        pair.backward()
        torch.distributed.barrier()
        pair.evaluate()
        pair.update()
    pair.check()


def passes_of_uneven_number():
    pair = Pair(lambda: Routed("layer drop"), stage=3)
    for schedule in ([[0, 1], [0], [0]], [[2]], [[0, 1, 2], [1]]):
        for ranks in schedule:
            pair.backward(ranks)
        for _ in range(pair.rank):
            pair.evaluate()
        pair.clip()
        pair.step()
        pair.zero_grad()
    if pair.rank == 1:
        close(pair.model.state_dict(), pair.plain.state_dict())
    pair.zero.barrier()
    pair.check()


def recovery_from_a_forward_that_raised():
    pair = Pair(Plain, stage=3)
    pair.update()
    hook = pair.model.blocks[pair.rank].up.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pair.model(torch.ones(WIDTH))
    hook.remove()
    pair.update()
    pair.check()


COUNTED = [rounds_do_not_grow_with_depth, a_block_that_is_no_longer_run_is_no_longer_gathered]
test_host_rounds_and_gathers_are_counted = cases_on_ranks(2, call, [(check,) for check in COUNTED])


ROUTES = itertools.product(["layer drop", "early exit", "shuffled"], [{}, {"guarded": False}])
CASES = [(each_rank_takes_its_own_path, *case) for case in ROUTES]
CASES += [(passes_of_uneven_number,), (recovery_from_a_forward_that_raised,)]
test_ranks_on_different_paths = cases_on_ranks(3, call, CASES)
test_different_paths_by_nccls_collectives = pytest.mark.slow(cases_on_ranks(3, rehearsed, CASES))
