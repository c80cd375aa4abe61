"""Chunk plans: complete, balanced, without waste, and the same as what is allocated."""

from collections import Counter

import pytest
import torch
from torch import nn

from isotrain.zero import (
    ZeroError,
    ZeroOptimizer,
    find_blocks,
    format_size,
    parse_size,
    search_chunks,
)
from tests.zero.awkward import MODELS, Block, Plain


def shaped(outside, inside, layers):
    def group(shapes):
        return nn.Sequential(nn.ParameterList(torch.empty(s, device="meta") for s in shapes))

    blocks = nn.ModuleList(group(inside) for _ in range(layers))
    return nn.ModuleDict({"outside": group(outside), "blocks": blocks})


def gpt2():
    matrices = [(2304, 768), (768, 768), (3072, 768), (768, 3072)]
    vectors = [(2304,), (3072,)] + [(768,)] * 6
    return shaped([(50257, 768), (1024, 768), (768,), (768,)], matrices + vectors, 12)


def llama_7b():
    inside = [(4096, 4096)] * 4 + [(11008, 4096)] * 3 + [(4096,)] * 2
    return shaped([(32000, 4096)] * 2 + [(4096,)], inside, 32)


def names(plan):
    return [slot.name for spec in plan.chunks for slot in spec.slots]


@pytest.mark.parametrize("build", [gpt2, llama_7b])
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_padding_and_balance_on_real_shapes(build, backend):
    model = build()
    total = sum(p.numel() for p in model.parameters())
    for ranks, stage in [(3, 2), (8, 3), (64, 2), (64, 3)]:
        plan = search_chunks(model, ranks, stage=stage, backend=backend)
        assert plan.used_bytes == 4 * total
        assert plan.wasted_bytes < 0.001 * plan.used_bytes
        for rank in (0, ranks - 1):
            owned = sum(numel for _, numel in plan.owned(rank).values())
            assert owned == pytest.approx(total / ranks, rel=0.01)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_every_element_has_one_owner(whole, backend):
    for name in ("Tied", "OddShapesAndStrides", "MixedDtypes", "FewerElementsThanRanks"):
        model = MODELS[name]()
        options = {"stage": 3, "chunk_size": 500, "whole_tensors": whole, "backend": backend}
        plan = search_chunks(model, 5, **options)
        assert sorted(names(plan)) == sorted(dict(model.named_parameters()))
        for key, p in model.named_parameters():
            pieces = [plan.owned(rank)[key] for rank in range(5) if key in plan.owned(rank)]
            covered = [i for offset, numel in pieces for i in range(offset, offset + numel)]
            assert covered == list(range(p.numel()))
            assert len(pieces) == 1 or (p.is_contiguous() and not whole)
        for spec in plan.chunks:
            assert {model.get_parameter(slot.name).dtype for slot in spec.slots} == {spec.dtype}


def test_nccl_packs_the_matrices_of_a_large_model():
    options = {"backend": "nccl", "param_dtype": torch.bfloat16}
    plan = search_chunks(llama_7b(), 64, **options)
    assert plan.num_chunks < 7 * 32 / 3
    assert plan.window_bytes >= 2 * max(spec.nbytes for spec in plan.chunks)
    small = search_chunks(gpt2(), 64, **options)
    assert small.chunk_bytes <= small.used_bytes / 8


def test_whole_tensors_are_balanced():
    plan = search_chunks(llama_7b(), 8, whole_tensors=True)
    loads = [sum(numel for _, numel in plan.owned(rank).values()) for rank in range(8)]
    assert max(loads) < 1.02 * min(loads)


def test_no_chunk_crosses_a_block_and_shared_parameters_stay_gathered():
    plan = search_chunks(MODELS["Tied"](), 2, stage=3)
    homes = {slot.name: spec.block for spec in plan.chunks for slot in spec.slots}
    shared = {"blocks.0.up.weight", "blocks.1.down.bias", "first.weight", "first.bias"}
    assert homes == {name: None if name in shared else name[:8] for name in homes}


def test_exclusion_and_freezing():
    model = MODELS["Frozen"]()
    plan = search_chunks(model, 2, exclude=["blocks.0.*", "blocks.2.*", model.head.bias])
    assert names(plan) == ["head.weight"]
    assert "blocks.1.up.weight" in names(search_chunks(model, 2, stage=3))
    with pytest.raises(ZeroError, match="matches no parameter"):
        search_chunks(model, 2, exclude=["haed.*"])


def test_auto_weighs_collectives_against_buffers_within_its_range():
    many = shaped([(8,)], [(4096,)] * 100, 100)
    assert search_chunks(Plain(), 8).chunk_bytes < search_chunks(many, 8).chunk_bytes
    assert search_chunks(many, 8).chunk_bytes < search_chunks(many, 8, backend="nccl").chunk_bytes
    assert search_chunks(many, 8, min_size="2KiB", max_size="100KiB").chunk_bytes == 100 * 1024
    assert search_chunks(many, 8, min_size="100MiB").chunk_bytes == 100 * 2**20
    with pytest.raises(ZeroError, match="above max_size"):
        search_chunks(many, 8, max_size="1KiB")


def test_the_report_tells_what_is_allocated():
    model = MODELS["MixedDtypes"]()
    plan = ZeroOptimizer(model, torch.optim.SGD, chunk_size="2KiB").plan
    storages = Counter(p.untyped_storage() for p in model.parameters())
    assert len(storages) == plan.num_chunks
    assert sum(storage.nbytes() for storage in storages) == plan.used_bytes + plan.wasted_bytes
    assert f"{plan.num_chunks} chunks, chunk size 2 KiB; {format_size(plan.used_bytes)}" in str(
        plan
    )


def test_finding_and_naming_blocks():
    model = MODELS["Experts"]()
    assert list(find_blocks(model)) == ["blocks.0", "blocks.1", "blocks.2"]
    assert list(find_blocks(model, ["blocks", "head"])) == [*find_blocks(model), "head"]
    experts = find_blocks(model, "blocks.*.experts.*")
    assert len(experts) == 12
    assert experts == find_blocks(model, ["Block"]) == find_blocks(model, [Block])
    assert list(find_blocks(MODELS["SequentialBranches"]())) == ["left.0", "left.2", "right.0"]


def test_sizes():
    sizes = [parse_size(text) for text in ("2KiB", "1.5 GB", "16mib", 7)]
    assert sizes == [2048, 1_500_000_000, 2**24, 7]
    assert [format_size(n) for n in (0, 1536, 2**30)] == ["0 B", "1.5 KiB", "1 GiB"]
    for bad in ("0", -1, "MiB", "3 parsecs", None):
        with pytest.raises(ZeroError, match="not a size"):
            parse_size(bad)
