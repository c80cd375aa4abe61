"""init_skip and init_rename."""

import functools
import logging

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from isotrain import checkpoint
from isotrain.checkpoint import transfer
from isotrain.checkpoint.weights import plain_state
from isotrain.errors import UserError
from isotrain.models.gpt import GPT
from tests.checkpoint.lives import layout, weights
from tests.harness import isotrain
from tests.toys import TINY


def net(head=2, **parts):
    return nn.ModuleDict({**parts, "head": nn.Linear(3, head)})


def body():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))


def load(tmp_path, model, skip=(), rename=None):
    source = net(encoder=body(), encoder_2=nn.Linear(3, 3))
    source.encoder[1].running_mean += 1
    save_file(source.state_dict(), tmp_path / "source")
    adapt = functools.partial(transfer.adapt, skip, rename or {})
    checkpoint.load_weights(tmp_path / "source", plain_state(model), adapt=adapt)
    return source


def test_a_backbone_is_renamed_copied_twice_and_gets_a_new_head(tmp_path, caplog):
    caplog.set_level(logging.INFO, "isotrain")
    model = net(5, student=body(), teacher=body())
    head = model["head"].weight.clone()
    source = load(tmp_path, model, ["head", "encoder_2"], {"encoder": ["student", "teacher"]})
    for name in ("student", "teacher"):
        torch.testing.assert_close(model[name].state_dict(), source.encoder.state_dict())
    assert torch.equal(model["head"].weight, head)
    assert "Fresh: head.bias, head.weight. Left out: encoder_2.bias" in caplog.text


def test_a_star_is_the_prefix_of_every_name(tmp_path):
    model = nn.ModuleDict({"inner": net(encoder=body(), other=nn.Linear(3, 3))})
    source = load(tmp_path, model, rename={"*": "inner", "encoder_2": "inner.other"})
    assert torch.equal(model.inner.other.weight, source.encoder_2.weight)
    assert torch.equal(model.inner["head"].weight, source["head"].weight)


@pytest.mark.parametrize(
    ("skip", "rename", "message"),
    [
        (["haed"], None, "'haed' matches no tensor"),
        ([], {"encode": "x"}, "no name starts with 'encode'"),
        ([], {"encoder_2": "head"}, "two tensors the name head"),
        (["encoder_2"], None, r"another shape: head.weight"),
    ],
)
def test_mistakes(tmp_path, skip, rename, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, net(5, encoder=body()), skip, rename)


class WithExtraState(GPT):
    def get_extra_state(self):
        return {"seen": torch.ones(2), "note": "text"}

    def set_extra_state(self, state):
        assert state["note"] == "text"


def test_a_sharded_run_takes_a_part_and_a_model_with_extra_state_samples(tmp_path):
    train = ["train", *TINY, "trainer.max_steps=1", "device=cpu"]
    extra = f"model._target_={__name__}.WithExtraState"
    isotrain(*train, extra, "seed=1", f"run_dir={tmp_path}/old")
    assert len(isotrain("sample", tmp_path / "old", "--tokens", "5", "--prompt", "Once")) > 5
    train += ["optimizer.lr=0", "model.layers=3", *layout("zero3", 2), f"init_from={tmp_path}/old"]
    assert "see init_skip" in isotrain(*train, code=1)
    output = isotrain(*train, "init_skip=[blocks.2,_extra_state]", f"run_dir={tmp_path}/new")
    assert "Fresh: blocks.2." in output
    old, new = weights(tmp_path / "old"), weights(tmp_path / "new")
    assert all(torch.equal(old[name], new[name]) for name in old) and len(new) > len(old)
