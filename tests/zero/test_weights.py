"""Averaged weights are swapped in and out, and the model is copied, as without sharding."""

import copy
import io
import itertools

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.swa_utils import AveragedModel

from tests.cases import cases_on_ranks
from tests.zero.awkward import Plain
from tests.zero.pair import STAGES, Side, same_as_plain, sgd


def by_rebinding(model, other):
    for p, q in zip(model.parameters(), other.parameters(), strict=True):
        p.data, q.data = q.data, p.data


def by_copying_data(model, other):
    for p, q in zip(model.parameters(), other.parameters(), strict=True):
        live = p.data.clone()
        p.data.copy_(q.data)
        q.data.copy_(live)


@torch.no_grad()
def by_copying_without_gradients(model, other):
    mine, theirs = list(model.parameters()), list(other.parameters())
    live = [p.clone() for p in mine]
    torch._foreach_copy_(mine, theirs)
    torch._foreach_copy_(theirs, live)


def by_state_dicts(model, other):
    live = copy.deepcopy(model.state_dict())
    model.load_state_dict(other.state_dict())
    other.load_state_dict(live)


@torch.no_grad()
def by_vectors(model, other):
    live = parameters_to_vector(model.parameters())
    vector_to_parameters(parameters_to_vector(other.parameters()), model.parameters())
    vector_to_parameters(live, other.parameters())


SWAPS = [by_rebinding, by_copying_data, by_copying_without_gradients, by_state_dicts, by_vectors]


def swapping(side, swap):
    torch.manual_seed(1)
    optimizer, average, seen = side.wrap(sgd), Plain(), []
    for export in (False, True):
        side.train(optimizer, range(2))
        swap(side.model, average)
        with torch.no_grad():
            seen.append(side.model(torch.ones(2, 12)))
        if export and side.sharded:
            optimizer.full_model_state_dict()
        swap(side.model, average)
    side.train(optimizer, range(2))
    return seen, average.state_dict()


def torchs_averaged_model(side):
    optimizer = side.wrap(sgd)
    average = AveragedModel(side.model)
    for seed in range(3):
        side.train(optimizer, [seed])
        average.update_parameters(side.model)
    return average.state_dict()


def copied_and_pickled(side):
    side.train(side.wrap(sgd), [0])
    twin, file = copy.deepcopy(side.model), io.BytesIO()
    assert all(type(p) is nn.Parameter for p in twin.parameters())
    if side.stage == 3:
        with side.refused(r"copy\.deepcopy\(model\)"):
            torch.save(side.model, io.BytesIO())
    torch.save(twin if side.stage == 3 else side.model, file)
    assert b"isotrain" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False).state_dict()


CASES = [(swapping, stage, swap) for stage in STAGES for swap in SWAPS]
CASES += itertools.product([torchs_averaged_model, copied_and_pickled], STAGES)
test_swaps_and_copies = cases_on_ranks(2, same_as_plain, CASES)


def masters_survive(stage, swap):
    """Each step is too small for bf16 to show, so a rounded master would lose it."""
    ends = []
    for swapped in (False, True):
        side, average = Side(stage, Plain), Plain().bfloat16()
        optimizer = side.wrap(torch.optim.SGD, lr=1e-3, param_dtype=torch.bfloat16)
        for seed in range(3):
            side.model(side.batch(seed).bfloat16()).backward()
            optimizer.step()
            if swapped:
                swap(side.model, average)
                side.model(side.batch(seed).bfloat16())
                optimizer.full_model_state_dict()
                swap(side.model, average)
        ends.append(optimizer.full_model_state_dict())
    torch.testing.assert_close(*ends, rtol=0, atol=0)


test_a_swap_does_not_round_the_masters = cases_on_ranks(
    2, masters_survive, list(itertools.product((2, 3), SWAPS))
)
