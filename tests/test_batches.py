import dataclasses
import random

import pytest
import torch

from isotrain.training.batches import Batches, MicroBatch, shuffled


@pytest.mark.parametrize("length", [1, 2, 3, 17, 64, 1000])
def test_shuffled_is_a_permutation(length):
    assert sorted(shuffled(position, length, 7) for position in range(length)) == [*range(length)]


def test_every_sample_is_about_as_likely_to_come_first():
    firsts = torch.tensor([shuffled(0, 10, key * 2**40 + key) for key in range(5000)]).bincount()
    assert 400 < firsts.min() <= firsts.max() < 600


def test_ranks_share_the_micro_batches_of_one_process():
    rng = random.Random(0)
    for _ in range(100):
        length, batch, micro, size = (rng.randint(1, top) for top in (60, 20, 8, 6))
        deal = (range(length), list, batch, micro, rng.randrange(99))
        alone = Batches(*deal)
        epoch = [alone[update] for update in range(alone.per_epoch)]
        assert sorted(i for whole in epoch for m in whole for i in m.batch) == [*range(length)]
        for update, whole in enumerate(epoch):
            shares = [Batches(*deal, rank, size)[update] for rank in range(size)]
            dealt = [m for turn in zip(*shares, strict=True) for m in turn]
            assert dealt[: len(whole)] == whole
            assert all(m == whole[0]._replace(samples=0) for m in dealt[len(whole) :])


def test_epochs_and_seeds_change_the_order_and_the_augmentation():
    class Noisy(list):
        def __getitem__(self, index):
            return index, torch.rand(()).item()

    def epoch(seed, number, micro=30):
        micro_batches = Batches(Noisy(range(30)), list, 30, micro, seed)[number]
        return [sample for m in micro_batches for sample in m.batch]

    assert epoch(0, 0) == epoch(0, 0, micro=7)
    for other in (epoch(0, 1), epoch(1, 0)):
        assert list(dict(other)) != list(dict(epoch(0, 0)))
        assert not set(other) & set(epoch(0, 0))


def test_a_batch_that_is_a_dataclass_reaches_the_device():
    pair = dataclasses.make_dataclass("Pair", ["x", "name"])(torch.ones(2), "first")
    moved = MicroBatch(pair, 2, 0).on(torch.device("meta"))
    assert (moved.x.is_meta, moved.name, pair.x.is_meta) == (True, "first", False)
