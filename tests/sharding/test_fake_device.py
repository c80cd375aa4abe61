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

from isotrain.launch.ranks import Ranks
from isotrain.sharding import fsdp_guard, strategy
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


@functools.cache
def register_fake_device():
    dist.destroy_process_group()
    members = {name: getattr(torch.cpu, name) for name in torch.cpu.__all__}
    members |= {"current_device": lambda: 0, "is_initialized": lambda: True}
    members |= {"_is_in_bad_fork": lambda: False, "manual_seed_all": lambda _: None}
    _setup_privateuseone_for_python_backend(NAME, types.SimpleNamespace(**members))
    dist.Backend.backend_capability["fake"].append(NAME)
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())


def on_a_fake_device(*case):
    register_fake_device()

    def new_group(parent, device, backend=None, ranks=None):
        return dist.new_group(ranks or dist.get_process_group_ranks(parent))

    # This guard reads the weights' norms in a few passes, on purpose.
    unguarded = mock.patch.object(fsdp_guard.ForwardGuard, "_read_marks", lambda *_: {})
    torch.cpu.Stream.record_event = lambda _: torch.cpu.Event()
    with mock.patch.object(groups, "_new_group", new_group), unguarded:
        one_update(*case)


CASES = [("ddp", {}), ("ddp", {"exact": True})]
for more in ({}, {"param_dtype": torch.bfloat16, "group_size": 2}):
    CASES += [("zero", {"stage": stage, **more}) for stage in (1, 2, 3)]
    CASES += [("fsdp", {"blocks": None, "param_dtype": None, **more})]
CASES += [("zero", {"stage": 3, "exact": True}), ("zero", {"stage": 2, "overlap": True})]
test_one_update_of_each_strategy = cases_on_ranks(1, on_a_fake_device, CASES)
