import copy
import importlib
import inspect
import sys

import pytest
import torch

from isotrain.errors import UserError
from isotrain.optim.muon import Muon, orthogonalize
from tests.optim.options import OPTIMIZERS, option


def tensors(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def run(optimizer, parameters, updates=range(3)):
    for update in updates:
        generator = torch.Generator().manual_seed(update + 1)
        for parameter in parameters:
            parameter.grad = torch.randn(parameter.shape, generator=generator)
        optimizer.step()


def grouped(name, parameters, **options):
    if name.endswith("8bit"):
        pytest.importorskip("bitsandbytes")
    kinds = zip(parameters, ["hidden", "embedding", "vector"], strict=True)
    groups = [{"params": [parameter], "kind": kind} for parameter, kind in kinds]
    # ZeRO leaves some groups empty on some ranks.
    return option("optimizer", name)([*groups, {"params": [], "kind": "hidden"}], **options)


SHAPES = (96, 64), (80, 64), (64,)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalize_keeps_directions_and_levels_their_sizes(shape):
    (matrix,) = tensors(shape)
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    core = u.T @ orthogonalize(matrix * 1e-3, 5) @ vh.T
    torch.testing.assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < core.diag().min() < core.diag().max() < 1.25
    assert not orthogonalize(torch.zeros(shape), 5).any()


def test_muon_is_torchs_muon_beside_torchs_adamw():
    start, ours, theirs = (tensors(*SHAPES) for _ in range(3))
    options = {"lr": 0.05, "weight_decay": 0.3}
    run(grouped("muon", ours, momentum=0.8, **options), ours)
    muon = torch.optim.Muon(theirs[:1], momentum=0.8, adjust_lr_fn="match_rms_adamw", **options)
    run(muon, theirs)
    run(torch.optim.AdamW(theirs[1:], betas=(0.8, 0.95), **options), theirs)
    assert (ours[0] - theirs[0]).norm() < 0.02 * (theirs[0] - start[0]).norm()  # theirs is in bf16
    torch.testing.assert_close(ours[1:], theirs[1:], atol=0, rtol=0)


def test_muon_takes_a_convolution_as_a_matrix():
    (filters,), (matrix,) = tensors((8, 4, 2, 2)), tensors((8, 16))
    filters = filters.to(memory_format=torch.channels_last)
    for parameter in (filters, matrix):
        run(Muon([parameter]), [parameter])
    torch.testing.assert_close(filters.flatten(1), matrix)


@pytest.mark.parametrize("key", ["lr", "weight_decay", "momentum", "beta2", "ns_steps"])
def test_muon_refuses_bad_values(key):
    with pytest.raises(UserError, match=f"optimizer.{key} must be"):
        Muon(tensors((2, 2)), **{key: -1})


@pytest.mark.parametrize("name", ["adamw", "adam"])
def test_eight_bits_follow_full_precision_and_spare_the_embeddings(name):
    start, ours, theirs = (tensors(*SHAPES) for _ in range(3))
    optimizer = grouped(f"{name}_8bit", ours, weight_decay=0.5)
    run(optimizer, ours)
    run(grouped(name, theirs, weight_decay=0.5), theirs)
    types = [optimizer.state[parameter]["state1"].dtype for parameter in ours]
    assert types == [torch.uint8, torch.float32, torch.float32]
    assert (ours[0] - theirs[0]).norm() < 0.03 * (theirs[0] - start[0]).norm()
    torch.testing.assert_close(ours[1:], theirs[1:])


def test_eight_bits_update_a_strided_view_in_place():
    plain, strided = tensors(*SHAPES), tensors(*SHAPES)
    chunk = strided[0].T.contiguous()
    strided[0] = chunk.T
    for parameters in (plain, strided):
        run(grouped("adamw_8bit", parameters), parameters)
    assert torch.equal(chunk.T, plain[0])


def test_eight_bits_can_be_checked_without_their_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    module = importlib.reload(importlib.import_module("isotrain.optim.eight_bit"))
    assert "weight_decay" in inspect.signature(module.Adam8bit).parameters
    with pytest.raises(UserError, match=r"pip install .*\[8bit\]"):
        module.AdamW8bit(tensors((2, 2)))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_dict_continues_exactly(name):
    first = tensors(*SHAPES)
    optimizer = grouped(name, first)
    run(optimizer, first)
    second = [parameter.clone() for parameter in first]
    resumed = grouped(name, second)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    run(optimizer, first, range(3, 5))
    run(resumed, second, range(3, 5))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_only_parameters_with_a_gradient_and_a_rate_move(name):
    start, parameters = tensors(*SHAPES), tensors(*SHAPES)
    optimizer = grouped(name, parameters)
    optimizer.param_groups[1]["lr"] = 0.0
    run(optimizer, parameters[:2])
    assert list(map(torch.equal, start, parameters)) == [False, True, True]
