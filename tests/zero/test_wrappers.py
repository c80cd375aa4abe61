"""Optimizers with methods, wrappers and closures, and loops that reach into their state."""

import itertools

import torch
from torch import optim

from tests.cases import cases_on_ranks
from tests.zero.pair import STAGES, same_as_plain, sgd


def each_parameter(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


class TwoPoints(optim.SGD):
    """Like a schedule-free optimizer, it is evaluated at other weights than it trains at."""

    note = "mine"

    def step(self, closure=None):
        super().step()
        for p in each_parameter(self):
            self.state[p].setdefault("mean", p.detach().clone()).lerp_(p.detach(), 0.3)

    def eval(self):
        for p, state in self.state.items():
            state["live"] = p.detach().clone()
            p.data.copy_(state["mean"])

    @torch.no_grad()
    def train(self):
        for p, state in self.state.items():
            p.copy_(state.pop("live", p))


class Lookahead(optim.Optimizer):
    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0
        self.param_groups, self.state = optimizer.param_groups, optimizer.state
        self.defaults, self.slow = optimizer.defaults, {}

    def zero_grad(self, set_to_none=True):
        self.optimizer.zero_grad(set_to_none)

    @torch.no_grad()
    def step(self, closure=None):
        for p in each_parameter(self):
            self.slow.setdefault(p, p.detach().clone())
        self.optimizer.step()
        self.count += 1
        for p, slow in self.slow.items() if self.count % 2 == 0 else ():
            p.data.copy_(slow.lerp_(p, 0.5))


class Sharpness(optim.SGD):
    """Climbs along the gradient, and steps with the gradient that it finds there."""

    @torch.no_grad()
    def climb(self):
        for p in each_parameter(self):
            p.add_(p.grad.sign(), alpha=0.01)

    def step(self, closure=None):
        if closure:
            self.climb()
            closure()
        super().step()


class Polyak(optim.SGD):
    """Scales its step by the loss."""

    def step(self, closure=None):
        for group in self.param_groups:
            group["lr"] = float(closure().detach())
        super().step()


class GlobalNorm(optim.SGD):
    def step(self, closure=None):
        grads = [p.grad for p in each_parameter(self)]
        norm = torch.stack([grad.norm() for grad in grads]).norm()
        for grad in grads:
            grad /= norm
        super().step()


class NeedsSquares(optim.SGD):
    def step(self, closure=None):
        torch.linalg.inv(each_parameter(self)[0].grad)


class Distance(optim.SGD):
    """As in Prodigy, the rate is a ratio of two sums over all parameters."""

    def __init__(self, params, horizon, lr=0.1):
        super().__init__(params, lr)
        self.floor = 1 / horizon

    @torch.no_grad()
    def step(self, closure=None):
        params = each_parameter(self)
        starts = [self.state[p].setdefault("start", p.clone()) for p in params]
        gain = sum((p.grad * (start - p)).sum() for p, start in zip(params, starts, strict=True))
        rate = max(self.floor, gain / sum(p.grad.abs().sum() for p in params))
        for p in params:
            p.sub_(rate * p.grad.sign())


def train_and_eval_reach_the_model(side):
    inner, seen = TwoPoints(side.model.parameters(), lr=0.1), []
    optimizer = side.wrap(inner)
    for caller in (optimizer, inner):
        caller.train()
        side.train(optimizer, range(3))
        caller.eval()
        seen.append({name: value.clone() for name, value in side.model.state_dict().items()})
    assert optimizer.note == "mine"
    optimizer.note = "changed"
    assert inner.note == "changed"
    return seen


def a_wrapper_inside_as_an_instance(side):
    side.train(side.wrap(Lookahead(sgd(side.model.parameters()))), range(5))


def a_wrapper_inside_as_a_function(side):
    side.train(side.wrap(lambda params: Lookahead(sgd(params))), range(5))


def a_wrapper_outside_is_refused_or_refreshed(side):
    inner = side.wrap(sgd)
    optimizer = Lookahead(inner)
    side.train(optimizer, range(2))
    if side.sharded:
        with side.refused("put a wrapper inside"):
            side.model.state_dict()
        with side.refused("put a wrapper inside"):
            side.backward(2)
        inner.zero_grad()
        inner.refresh()
    side.train(optimizer, [2])


def two_passes_are_refused(side):
    optimizer = side.wrap(Sharpness(side.model.parameters(), lr=0.1), elementwise=True)
    side.train(optimizer, [0])
    if side.sharded:
        side.backward(1)
        with side.refused("two passes cannot be sharded"):
            optimizer.climb()
        side.model, before = type(side.model)(), side.model
        optimizer = side.wrap(Sharpness(side.model.parameters(), lr=0.1), elementwise=True)
        with side.refused("re-evaluates a closure"):
            optimizer.step(lambda: side.backward(1))
        side.model = type(side.model)()
        optimizer = side.wrap(Sharpness(side.model.parameters(), lr=0.1), elementwise=True)
        with side.refused("re-evaluates a closure"):
            optimizer.step(lambda: [side.backward(1), None][1])
        side.model = before


def a_closure_gives_the_mean_loss(side):
    optimizer = side.wrap(Polyak(side.model.parameters(), lr=0.1), elementwise=True)
    for seed in range(2):
        optimizer.zero_grad()
        loss = side.backward(seed)
        optimizer.step(lambda loss=loss: loss)


def a_statistic_of_all_parameters_is_refused(side):
    if side.sharded:
        with side.refused("GlobalNorm takes other steps"):
            side.wrap(GlobalNorm(side.model.parameters(), lr=0.1))
        with side.refused("Distance takes other steps"):
            side.wrap(Distance(side.model.parameters(), 10**6))
        with side.refused("NeedsSquares fails a trial"):
            side.wrap(NeedsSquares(side.model.parameters()))


def resetting_the_state(side):
    optimizer, model = side.wrap(sgd), side.model
    assert model.head.weight not in optimizer.state
    side.train(optimizer, range(2))
    assert all(p in optimizer.state for p in model.parameters())
    optimizer.state.pop(model.head.weight)
    del optimizer.state[model.first.weight]
    optimizer.state[model.blocks[0].up.weight] = {}
    optimizer.state[model.blocks[1].up.weight].clear()
    if side.sharded:
        with side.refused(r"state for head\.bias is sharded"):
            optimizer.state[model.head.bias]["momentum_buffer"].zero_()
    side.train(optimizer, range(2, 4))
    optimizer.state.clear()
    side.train(optimizer, range(4, 6))


LOOPS = [
    train_and_eval_reach_the_model,
    a_wrapper_inside_as_an_instance,
    a_wrapper_inside_as_a_function,
    a_wrapper_outside_is_refused_or_refreshed,
    two_passes_are_refused,
    a_closure_gives_the_mean_loss,
    a_statistic_of_all_parameters_is_refused,
    resetting_the_state,
]
test_wrappers_methods_and_state = cases_on_ranks(
    2, same_as_plain, list(itertools.product(LOOPS, STAGES))
)
