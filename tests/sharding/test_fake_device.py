"""One update of each strategy on a device that has no values, as rank 0 of a pretended cluster.

An operation that mixes its tensors with the host's fails, as it does on a GPU, and so does reading
a value. That finds what was left on the host, and waits for the device that nobody meant.
"""

import functools
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from isotrain.config.compose import compose
from isotrain.launch.ranks import Ranks
from isotrain.models.gpt import GPT
from isotrain.sharding import fsdp_guard, strategy
from isotrain.training.batches import MicroBatch
from isotrain.training.state import TrainState
from isotrain.training.update import update
from isotrain.zero import groups
from tests.cases import cases_on_ranks
from tests.zero.awkward import MODELS, WIDTH

NAME = "pretend"


class OnlyTheDeviceIsFake(TorchDispatchMode):
    """The host's tensors keep their values, since ranks agree by them."""

    def __init__(self):
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not all(issubclass(cls, FakeTensor) for cls in types):
            return NotImplemented  # a DTensor comes back with its local part
        there = any(isinstance(leaf, FakeTensor) for leaf in tree_leaves((args, kwargs)))
        if there or NAME in str(kwargs.get("device")):
            with self.fake:
                if func is torch.ops.aten._to_copy.default and not there:  # from the host
                    dtype = kwargs.get("dtype") or args[0].dtype
                    return torch.empty(args[0].shape, dtype=dtype, device=kwargs["device"])
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def one_update(name, options):
    device = torch.device(NAME, 0)
    groups._leases.clear()  # finding a free one reads a value, once for each optimizer
    ranks = Ranks.alone()
    ranks.size, ranks.device = dist.get_world_size(), device
    ranks.sum, ranks._names = dict, []
    ranks.accelerator = types.SimpleNamespace(prepare_model=lambda model, **_: model)
    with OnlyTheDeviceIsFake():
        with device:
            model = MODELS["Tied"]()
        model.to = lambda _: model  # torch cannot move fake parameters, and they are there already
        factory = functools.partial(torch.optim.AdamW, foreach=True)
        sharded = strategy(name)(
            model, factory, [{"params": [*model.parameters()]}], ranks, **options
        )
        for _ in range(2):
            dtype = options.get("param_dtype") or torch.float32
            with sharded.accumulating(last=True):
                sharded.forward(torch.ones(2, WIDTH, device=device, dtype=dtype)).backward()
            assert sharded.clip(1.0, 1.0).device == device
            sharded.optimizer.step()
            sharded.zero_grad()
        assert all(state["exp_avg"].device == device for state in sharded.inner.state.values())
        assert sharded.inner.state
        with pytest.raises(RuntimeError, match=r"same device|different devices"):  # by version
            sharded.shards[0].values.flatten()[:2] + torch.ones(2)


def waits_once(overrides):
    """A whole update of the GPT, whose loss is in pieces. Any other wait would read a value."""
    sizes = ["model.layers=1", "model.width=8", "model.heads=1", "trainer.micro_batch_size=2"]
    config = compose([*sizes, "sharding=zero", "optimizer.fused=false", *overrides])
    ranks, fetches = Ranks.alone(), []
    ranks.device = torch.device(NAME, 0)
    groups._leases.clear()
    tokens = torch.zeros(2, 128).long()
    batch = [MicroBatch({"tokens": tokens, "targets": tokens}, 2, seed) for seed in (0, 1)]
    with OnlyTheDeviceIsFake():
        with ranks.device:
            model = GPT(50_000, layers=1, heads=1, width=8)
        optimizer = functools.partial(torch.optim.AdamW, foreach=True)
        parameters = [{"params": [*model.parameters()]}]
        sharded = strategy("zero")(model, optimizer, parameters, ranks, stage=2)
        state = TrainState(config, ranks, sharded, mock.Mock())
        state.passes.tally.fetch = lambda sums, _: fetches.append(sums) or ({"loss": 1.0}, 1.0)
        update(state, 1, batch)
    assert len(fetches) == 1 and sharded.inner.state


@functools.cache
def register_fake_device():
    dist.destroy_process_group()
    members = {name: getattr(torch.cpu, name) for name in torch.cpu.__all__}
    members |= {"current_device": lambda: 0, "is_initialized": lambda: True}
    members |= {"_is_in_bad_fork": lambda: False, "manual_seed_all": lambda _: None}
    members |= {"manual_seed": lambda _: None, "get_amp_supported_dtype": lambda: [torch.half]}
    _setup_privateuseone_for_python_backend(NAME, types.SimpleNamespace(**members))
    dist.Backend.backend_capability["fake"].append(NAME)
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())


def on_a_fake_device(*case, check=one_update):
    register_fake_device()

    def new_group(parent, device, backend=None, ranks=None):
        return dist.new_group(ranks or dist.get_process_group_ranks(parent))

    # This guard reads the weights' norms in a few passes, on purpose.
    unguarded = mock.patch.object(fsdp_guard.ForwardGuard, "_read_marks", lambda *_: {})
    torch.cpu.Stream.record_event = lambda _: torch.cpu.Event()
    with mock.patch.object(groups, "_new_group", new_group), unguarded:
        check(*case)


CASES = [("ddp", {}), ("ddp", {"exact": True})]
for more in ({}, {"param_dtype": torch.bfloat16, "group_size": 2}):
    CASES += [("zero", {"stage": stage, **more}) for stage in (1, 2, 3)]
    CASES += [("fsdp", {"blocks": None, "param_dtype": None, **more})]
CASES += [("zero", {"stage": 3, "exact": True}), ("zero", {"stage": 2, "overlap": True})]
test_one_update_of_each_strategy = cases_on_ranks(1, on_a_fake_device, CASES)


def on_a_fake_device_an_update_waits_once(*overrides):
    on_a_fake_device(overrides, check=waits_once)


test_an_update_waits_for_the_device_once = cases_on_ranks(
    1, on_a_fake_device_an_update_waits_once, [("trainer.ema_decay=0.9",)]
)
