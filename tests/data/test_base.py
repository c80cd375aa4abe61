import random

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, TensorDataset

from isotrain.data import Data, as_data
from isotrain.errors import UserError


class Noisy(Dataset):
    def __init__(self, values, noise=lambda: torch.rand(()) + np.random.rand() + random.random()):
        self.values, self.noise = values, noise
        self.info = {"features": np.int64(1)}

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return {"inputs": self.values[index] + self.noise()}


def test_a_bare_data_set_is_split_the_same_way_whatever_the_seed():
    splits = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        np.random.seed(seed)
        data = as_data(list(range(100)), val_fraction=0.2)
        splits.append((list(data.train), list(data.val)))
    train, val = splits[0]
    assert splits[1] == splits[0]
    assert len(val) == 20 and sorted(train + val) == list(range(100))
    assert min(val) < 50 < max(val)
    assert as_data(list(range(100)), val_fraction=0).val is None


def test_pairs_mappings_and_attributes_are_taken_as_they_are():
    train, val = Noisy(range(5)), Noisy(range(3))
    train.collate = list
    for built in (train, val), {"train": train, "val": val}:
        data = as_data(built)
        assert (data.train, data.val, data.collate) == (train, val, list)
        assert data.info == {"features": 1} and type(data.info["features"]) is int
    assert as_data(train).collate is list
    assert as_data(Data(train, fingerprint="mine")).fingerprint == "mine"


def test_the_fingerprint_sees_any_one_sample_but_not_augmentation():
    values = list(range(200))
    first = as_data(Noisy(values)).fingerprint
    torch.manual_seed(5)
    before = torch.get_rng_state()
    assert as_data(Noisy(values)).fingerprint == first
    assert torch.equal(torch.get_rng_state(), before)
    for index in (0, 77, 199):
        assert as_data(Noisy([*values[:index], -1, *values[index + 1 :]])).fingerprint != first


def test_a_private_generator_is_warned_of_and_does_not_block_a_resume(caplog):
    def build():
        return as_data(Noisy(range(20), np.random.default_rng().random))

    assert build().fingerprint == build().fingerprint
    assert "will not repeat" in caplog.text


@pytest.mark.parametrize(
    ("built", "message"),
    [
        (iter([1, 2]), "can be read only once"),
        (torch.utils.data.DataLoader([1, 2]), "is a DataLoader"),
        (None, "of type NoneType"),
        ("data.csv", "of type str"),
        ({"train": [1], "vla": [2]}, "'train', 'val' and 'test'"),
        ({"val": [1]}, "'train', 'val' and 'test'"),
        ({"train": [1], "val": {"news": []}}, "validation set 'news' .* has no samples"),
        ({"train": [1], "val": {"a/b": [1]}}, "Name each validation set"),
        ({"train": [1], "val": [1], "test": "a.csv"}, "test set is of type str"),
        (([1], [2], [3]), "tuple of 3"),
        (TensorDataset(torch.zeros(0)), "has no samples"),
        ([1], "leaves none of the 1 samples"),
        (([torch.zeros(2), torch.zeros(3)], None), "cannot be stacked"),
        (Data([1], info={"path": object()}), "info must map"),
    ],
)
def test_a_wrong_return_value_is_named(built, message):
    with pytest.raises(UserError, match=message):
        as_data(built)
