import functools

import pytest
import torch
from torch import nn

from isotrain.errors import UserError
from isotrain.models.gpt import GPT
from isotrain.optim import param_groups
from isotrain.optim.groups import scale_rates


def gpt(**options):
    return GPT(vocab_size=11, layers=2, heads=2, width=8, **options)


def by_name(model, rules=(), optimizer=None):
    groups = param_groups(model, rules, optimizer)
    names = {parameter: name for name, parameter in model.named_parameters()}
    listed = [(names[p], group) for group in groups for p in group["params"]]
    assert sorted(n for n, _ in listed) == sorted(n for p, n in names.items() if p.requires_grad)
    return {name: {k: v for k, v in group.items() if k != "params"} for name, group in listed}


def test_kinds_and_default_decay():
    for name, options in by_name(gpt()).items():
        if "norm" in name:
            assert options == {"kind": "vector", "weight_decay": 0}
        else:
            assert options == {"kind": "hidden" if "blocks" in name else "embedding"}


def test_kinds_in_other_networks():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.LayerNorm([2, 4, 4]), nn.Linear(4, 2))
    model.append(nn.Linear(2, 2).requires_grad_(False))  # a teacher
    kinds = {name: options["kind"] for name, options in by_name(model).items()}
    assert (kinds.pop("0.weight"), kinds.pop("2.weight")) == ("hidden", "embedding")
    assert kinds == dict.fromkeys(["0.bias", "1.weight", "1.bias", "2.bias"], "vector")

    adapted = gpt().requires_grad_(False)
    adapted.blocks[1].mlp.requires_grad_(True)
    assert [options["kind"] for options in by_name(adapted).values()] == ["hidden", "hidden"]


def test_later_rules_win_key_by_key():
    rules = [
        {"match": "blocks.*", "lr": 0.1},
        {"match": "blocks.1", "lr": 0.2, "weight_decay": 0.3},
        {"match": "*.down.*", "lr": 0.4, "kind": "embedding"},
    ]
    found = by_name(gpt(), rules)
    assert found["head.weight"] == {"kind": "embedding"}
    assert found["blocks.0.mlp_norm.weight"] == {"kind": "vector", "lr": 0.1, "weight_decay": 0}
    assert found["blocks.1.mlp_norm.weight"] == {"kind": "vector", "lr": 0.2, "weight_decay": 0.3}
    assert found["blocks.1.mlp.down.weight"] == {
        "kind": "embedding",
        "lr": 0.4,
        "weight_decay": 0.3,
    }


def test_the_first_group_has_the_optimizers_own_rate_while_any_does():
    assert param_groups(gpt())[0]["kind"] == "hidden"
    rules = [{"match": name, "lr": 0.1} for name in ("embedding", "blocks", "head")]
    assert "lr" not in param_groups(gpt(), [*rules, {"match": "norm", "weight_decay": 0.1}])[0]
    assert param_groups(gpt(), [{"match": "*", "lr": 0.1}])[0]["kind"] == "hidden"


def test_freezing_and_thawing_on_the_meta_device():
    with torch.device("meta"):
        model = gpt()
    rules = [{"match": "*", "freeze": True}, {"match": "head", "freeze": False}]
    assert by_name(model, rules) == {"head.weight": {"kind": "embedding"}}


@pytest.mark.parametrize("name", ["embedding", "head"])
def test_a_tied_matrix_answers_to_either_name(name):
    found = by_name(gpt(tie_embeddings=True), [{"match": name, "lr": 0.5}])
    assert found["embedding.weight"] == {"kind": "embedding", "lr": 0.5}


def test_rules_take_the_optimizers_own_arguments():
    found = by_name(gpt(), [{"match": "head", "betas": [0.5, 0.9]}], torch.optim.AdamW)
    assert found["head.weight"]["betas"] == [0.5, 0.9]


def test_an_optimizer_without_decay():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Rprop(param_groups(model, [], torch.optim.Rprop), lr=0.5)
    before = model.bias.detach().clone()
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(model.bias, before - 0.5)
    with pytest.raises(UserError, match="sets 'weight_decay'"):
        param_groups(model, [{"match": "*", "weight_decay": 0.1}], torch.optim.Rprop)


def test_a_rate_for_what_the_model_froze_is_refused():
    model, rule = gpt(), {"match": "head", "lr": 0.1}
    assert "head.weight" not in by_name(model, [rule, {"match": "head", "freeze": True}])
    with pytest.raises(UserError, match="freeze: false"):
        param_groups(model, [rule])


def test_a_parameter_in_no_phase_is_refused():
    phases = {"one": ["blocks", "embedding", "norm"]}
    with pytest.raises(UserError, match=r"match:head\.weight,freeze:true"):
        param_groups(gpt(), phases=phases)
    assert param_groups(gpt(), [{"match": "head.weight", "freeze": True}], phases=phases)


class HeadNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2, 4))


def test_biases_and_norms_with_several_axes_get_no_decay():
    shapes = {"up_proj": (2, 4, 8), "up_proj_bias": (2, 8), "gain": (1, 4, 1, 1)}
    experts = nn.ParameterDict({name: torch.ones(shape) for name, shape in shapes.items()})
    model = nn.Sequential(experts, HeadNorm(), nn.Conv1d(4, 1, 1, bias=False), nn.Linear(4, 1))
    spared = {name for name, options in by_name(model).items() if "weight_decay" in options}
    assert spared == {"0.up_proj_bias", "0.gain", "1.weight", "3.bias"}
    as_stored = param_groups(model, kinds_by_shape=True)
    assert [len(g["params"]) for g in as_stored if "weight_decay" in g] == [1]


def test_lr_scale_multiplies_the_optimizers_rate_or_the_rules():
    rules = [{"match": "blocks", "lr_scale": 0.25}, {"match": "blocks.1", "lr": 8.0}]
    model, factory = gpt(), functools.partial(torch.optim.SGD, lr=1.0)
    groups = factory(scale_rates(param_groups(model, rules), factory, 2)).param_groups
    rates = {p: group["lr"] for group in groups for p in group["params"]}
    weights = [model.head.weight, *(block.mlp.down.weight for block in model.blocks)]
    assert [rates[p] for p in weights] == [2, 0.5, 4] and groups[0]["lr"] == 2


def test_lbfgs_gets_the_one_group_that_it_accepts():
    model = gpt()
    optimizer = torch.optim.LBFGS(param_groups(model, [], torch.optim.LBFGS))
    assert len(optimizer.param_groups[0]["params"]) == len(list(model.parameters()))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"match": "embeding.*", "lr": 1}, "matches no parameter. Did you mean 'embedding.*'?"),
        ({"match": "mlp", "lr": 1}, "Did you mean '*.mlp'?"),
        ({"match": "xyz", "lr": 1}, "Names are like embedding.weight"),
        ({"match": "*", "frezee": True}, "Did you mean 'freeze'?"),
        ({"match": "*", "kind": "hiden"}, "Did you mean 'hidden'?"),
        ({"match": "*", "freeze": True}, "nothing to train"),
        ({"match": "*", "freeze": "no"}, "true or false"),
        ({"match": "*", "lr": -1}, "param_groups[0].lr must be a number"),
        ({"match": "*", "lr": "fast"}, "param_groups[0].lr must be a number"),
        ({"match": "*"}, "something to set"),
        ({"lr": 1, "freeze": False}, "needs a pattern"),
        ("head.*", "must be a mapping"),
    ],
)
def test_mistakes(rule, message):
    with pytest.raises(UserError) as error:
        param_groups(gpt(), [rule])
    assert message in str(error.value)
