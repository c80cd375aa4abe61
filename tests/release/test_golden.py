"""Values that stored runs depend on. If one of these fails, fix the code and never the value."""

import random

import numpy as np
import pytest
import torch

from isotrain import build
from isotrain.config.compose import compose
from isotrain.training.batches import Batches
from isotrain.training.order import shuffled
from isotrain.training.seeds import derive
from tests.toys import toy


class Draws:
    """Each sample is its index, and a draw from each global generator."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        numpy_draw, torch_draw = np.random.randint(1000), torch.randint(1000, ())
        return index, random.randrange(1000), int(numpy_draw), int(torch_draw)


def test_derived_seeds():
    assert derive("order", "0", 0) == 8254490431549880235
    assert derive("model", 0) == 5889634407171732195
    assert derive("init", 3, "blocks.0.mlp.up") == 621535690714186739
    assert derive("data", 1) == 2760992128896238677


def test_the_permutation():
    assert [shuffled(i, 10, 7) for i in range(10)] == [1, 3, 8, 7, 6, 0, 9, 4, 2, 5]
    assert [shuffled(i, 10**9, 2**62 + 1) for i in range(3)] == [143846629, 252954878, 844608181]


def test_the_sample_order_with_the_seeds_of_samples_and_micro_batches():
    batches = Batches(Draws(), list, 5, 3, seed=0)
    first = [(0, 41, 545, 393), (1, 675, 258, 930), (9, 946, 915, 443)]
    assert [micro[:3] for micro in batches[0]] == [
        (first, 3, 2200545446204445536),
        ([(6, 287, 75, 315), (2, 356, 546, 66)], 2, 4241805649750525414),
    ]
    second_epoch = ([(8, 266, 414, 942), (1, 273, 896, 968)], 2, 4816759871556035722)
    assert batches[2][1][:3] == second_epoch


@pytest.mark.parametrize(
    ("overrides", "name", "values"),
    [
        ([], "embedding.weight", [-0.0899265, 0.0014009, 0.0439339]),
        ([], "blocks.2.mlp.down.weight", [0.0125369, 0.0160221, -0.0328388]),
        (["model=resnet", "data=images"], "stem.0.weight", [0.089817, -0.2205119, 0.0282817]),
        (["model=resnet", "data=images"], "head.weight", [0.1228185, -0.0398627, -0.1105912]),
    ],
)
def test_first_weights_from_init_weights(overrides, name, values):
    config = compose(overrides)
    weights = build.model(config, build.data(config).info).state_dict()[name]
    assert weights.flatten()[:3].tolist() == pytest.approx(values, abs=1e-6)


def test_first_weights_from_a_constructor_and_the_held_out_samples():
    config = compose([*toy(), "+data.split_method=shuffled"])
    weights = build.model(config, {}).head.weight[0]
    assert weights.tolist() == pytest.approx([0.1225, -0.3688, 0.2442, -0.1593], abs=1e-4)
    assert build.data(config).val.indices == [2, 10, 11, 28, 41]


@pytest.mark.parametrize(
    ("data", "fingerprint"),
    [
        ("text", "57c94f176cb4342b7676da75d5cd8854"),
        ("pairs", "1d542eabe16dfe39ff75ff76cdc2bc4f"),
        ("labelled", "e34f3323b9b320901857ccc0849ff45f"),
    ],
)
def test_fingerprints(data, fingerprint):
    assert (
        build.data(compose([f"data={data}", "++data.split_method=shuffled"])).fingerprint
        == fingerprint
    )
