"""`ZeroOptimizer(exact=True)` against gradients that are added one by one, in one process."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from torch import optim

from isotrain.zero import ZeroOptimizer, peers
from isotrain.zero.norm import exact_norm, exact_square
from isotrain.zero.probe import Traits, probe
from tests.cases import cases_on_ranks
from tests.research import GlobalNorm, Lookahead, ScheduleFree
from tests.toys import NoisySGD
from tests.zero.awkward import MODELS, WIDTH
from tests.zero.pair import STAGES, rank_and_size, sgd

MICRO_BATCHES = 5
NAMES = ["Plain", "Tied", "Experts", "SometimesUsed", "OddShapesAndStrides", "Frozen"]


def adds_in_order(name, stage, native):
    rank, size = rank_and_size()
    torch.manual_seed(0)
    plain = MODELS[name]()
    torch.manual_seed(0)
    model, reference = MODELS[name](), sgd(plain.parameters())
    with mock.patch.object(peers, "MESSAGE_DEVICES", () if native else ("cpu",)):
        zero = ZeroOptimizer(
            model, sgd(model.parameters()), stage=stage, chunk_size="2KiB", exact=True
        )
    for step in range(3):
        generator = torch.Generator().manual_seed(step)
        batches = [(torch.randn(3, 5, WIDTH, generator=generator), n) for n in range(MICRO_BATCHES)]
        for batch in batches:
            plain(*batch).backward()
        for place in range(rank, -(-MICRO_BATCHES // size) * size, size):
            with contextlib.nullcontext() if place < MICRO_BATCHES else zero.standing_in():
                model(*batches[place % MICRO_BATCHES]).backward()
        for optimizer in (reference, zero):
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


CASES = list(itertools.product(NAMES, STAGES, (False, True)))
test_the_weights_are_those_of_plain_accumulation_also_by_nccls_collectives = cases_on_ranks(
    3, adds_in_order, CASES
)


@pytest.mark.parametrize("seed", range(5))
def test_the_norm_is_right_and_the_same_however_it_is_cut(seed):
    torch.manual_seed(seed)
    rows = 1500
    values = (torch.randn(rows, 128) * 10.0 ** torch.randint(-25, 5, (rows, 1))).flatten()
    alone = peers.Peers(None, torch.device("cpu"))
    norm = exact_norm([values], alone)
    assert norm.item() == pytest.approx(values.double().norm().item(), rel=2e-7)
    cuts = sorted([128, *(128 * torch.randint(rows, (6,))).tolist()])
    assert exact_norm(list(values.tensor_split(cuts))[::-1], alone) == norm
    values[seed] = torch.nan if seed % 2 else torch.inf
    assert not exact_norm([values], alone).isfinite()


@pytest.mark.parametrize(
    ("factory", "traits"),
    [
        (optim.AdamW, Traits()),
        (optim.Adafactor, Traits()),
        (Lookahead, Traits()),
        (ScheduleFree, Traits()),
        (GlobalNorm, Traits(couples_tensors=True)),
        (NoisySGD, Traits(draws_noise=True)),
        (lambda groups, lr: GlobalNorm(groups, lr, noise=1e-3), Traits(True, True)),
    ],
)
def test_a_trial_finds_how_an_optimizer_behaves(factory, traits):
    before = torch.get_rng_state()
    groups = [{"kind": "hidden"}, {"kind": "vector", "lr": 1e-3}]
    assert probe(lambda groups: factory(groups, lr=0.01), groups, "cpu") == traits
    assert torch.equal(before, torch.get_rng_state())


def test_the_exact_squares_of_shards_add_up_to_the_whole_tensors():
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0)).exp().bfloat16()
    whole = exact_square(values.view(10, 100))
    assert whole == sum(map(exact_square, values.split([128, 0, 512, 360])))
    assert float(whole) == pytest.approx(values.double().square().sum().item(), rel=1e-6)
    assert exact_square(torch.tensor([3 + 4j])) == 25
    assert exact_square(torch.tensor([torch.nan])) == torch.inf
