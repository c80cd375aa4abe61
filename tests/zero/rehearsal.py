"""NCCL's branch over gloo, with the hazards of a GPU's collectives made visible.

An output holds garbage until it is waited for, and an input must not change before that.
"""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes as unseen  # by memory tests

from isotrain.zero import peers


class Poisoned:
    @unseen()
    def __init__(self, start, output, given):
        """`start(output, given)` begins the real collective. Either tensor may be None."""
        self._output, self._given = output, given
        self._result, sent = (None if t is None else t.clone() for t in (output, given))
        self._work = start(self._result, sent)
        if output is not None:
            output.data.fill_(torch.nan if output.is_floating_point() else 77)
        self._before = None if given is None else given.clone()

    @unseen()
    def wait(self):
        self._work.wait()
        if self._given is not None:
            exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
            torch.testing.assert_close(self._given, self._before, **exactly, msg="changed early")
        if self._output is not None:
            self._output.data.copy_(self._result)


class Collectives:
    """Stands in for `torch.distributed`."""

    def __getattr__(self, name):
        return getattr(dist, name)

    @unseen()
    def all_gather_single(self, output, mine, **options):
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        kept = mine.clone()
        work = Poisoned(lambda *tensors: gather(*tensors, **options), output, mine)
        work._before = mine.data.copy_(kept).clone()  # in place, this rank's range stays readable
        return work

    def reduce_scatter_single(self, output, whole, **options):
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return Poisoned(lambda *tensors: scatter(*tensors, **options), output, whole)

    def all_to_all_single(self, output, whole, *rest):
        return Poisoned(lambda *tensors: dist.all_to_all_single(*tensors, *rest), output, whole)

    def all_reduce(self, values, *rest, **options):
        return Poisoned(lambda out, _: dist.all_reduce(out, *rest, **options), values, None)

    def reduce(self, values, **options):
        receives = dist.get_rank(options["group"]) == options["group_dst"]
        return self._rooted(dist.reduce, values, receives, options)

    def broadcast(self, values, **options):
        if not options.get("async_op"):
            return dist.broadcast(values, **options)
        receives = dist.get_rank(options["group"]) != options["group_src"]
        return self._rooted(dist.broadcast, values, receives, options)

    def _rooted(self, collective, values, receives, options):
        if receives:
            return Poisoned(lambda out, _: collective(out, **options), values, None)
        return Poisoned(lambda _, given: collective(given, **options), None, values)


@contextlib.contextmanager
def as_on_gpus():
    with mock.patch.multiple(peers, MESSAGE_DEVICES=(), dist=Collectives()):
        yield


def rehearsed(check, *case):
    with as_on_gpus():
        check(*case)
