import pytest
import torch
from torch import nn

from isotrain.errors import UserError
from isotrain.models.gpt import GPT
from isotrain.optim import param_groups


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


def test_a_rule_for_frozen_parameters_is_reported(caplog):
    param_groups(gpt(), [{"match": "head", "lr": 0.1}, {"match": "head", "freeze": True}])
    assert "param_groups[0] has no effect" in caplog.text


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
