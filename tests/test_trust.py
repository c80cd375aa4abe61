"""A run from elsewhere calls only what it may. Each forbidden call would only make a folder."""

import os
import shutil
import sys

import pytest
import yaml

import isotrain
from isotrain.errors import UserError
from isotrain.runs import trust
from tests import harness
from tests.toys import TINY

MAKES_MARKER = "import os; os.makedirs('marker')\ndef build(): ...\n"


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    """A stored config's path, in a working directory that has a module of the user's own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_code.py").write_text("import os\nfrom os import makedirs\ndef build(): ...\n")
    (tmp_path / "theirs").mkdir()
    yield tmp_path / "theirs/config.yaml"
    sys.modules.pop("own_code", None)
    assert not list(tmp_path.rglob("marker"))


@pytest.mark.parametrize(
    "target",
    [
        "isotrain.data.text.text",
        "isotrain.optim.schedules.cosine",
        "isotrain.models.Supervised",
        "torch.nn.MSELoss",
        "torch.optim.RMSprop",
        "torch.optim.lr_scheduler.StepLR",
        "torch.utils.data.TensorDataset",
        "own_code.build",
    ],
)
def test_what_any_run_may_name(target, theirs):
    values = {"model": {"part": {"_target_": target}}, "loop": "isotrain.trainer.train"}
    assert trust.checked(values, theirs) == values


@pytest.mark.parametrize(
    "target",
    [
        "os.makedirs",
        "os:makedirs",
        "this.s",
        "torch.load",
        "torch.nn.Linear.load_state_dict",
        "isotrain.load",
        "isotrain.files.replacing",
        "isotrain.paths.os.makedirs",
        "own_code.os.makedirs",
        "own_code.makedirs",
        "own_code.build.__globals__.update",
        "${name}",
    ],
)
def test_what_it_may_not_name_anywhere(target, theirs):
    node = {"_target_": target, "_partial_": True}
    for values in (
        {"model": node},
        {"model": {"_target_": "torch.nn.Sequential", "_args_": [[node]]}},
        {"trainer": {"phases": [{"optimizer": {"_recursive_": False, "inner": node}}]}},
        {"+model._target_": target},
        {"loop": target},
    ):
        with pytest.raises(UserError, match="--trust"):
            trust.checked(values, theirs)


@pytest.mark.parametrize(
    "values",
    [
        {"data": {"path": "https://example.org/${oc.env:HOME}"}},
        {"data": {"path": ["${oc.${name}:HOME}"]}},
        {"model": "${oc.select:none,{_target_:os.makedirs}}"},
        {"data": {"options": {"trust_remote_code": True}}},
        {"model": {"teacher": {"trust": True}}},
        {"logger": {"settings": {"base_url": "https://example.org"}}},
        {"cluster": {"options": {"wrap": "mkdir marker"}}},
    ],
)
def test_other_ways_to_code_and_secrets(values, theirs):
    with pytest.raises(UserError, match="--trust"):
        trust.checked(values, theirs)
    with trust.consenting(trust.Consent(trust=True)):
        assert trust.checked(values, theirs) == values


def test_an_older_run_keeps_its_values_and_reads_no_environment(theirs):
    plain = {"data.tokenizer": "${oc.select:model.name,bytes}"}
    values = {"data": {"path": "/data/a"}, "cluster": {"options": {"account": "lab"}}}
    stored = values | {"interpolations": plain | {"data.path": "${oc.env:DATA}/a"}}
    assert trust.checked(stored, theirs) == values | {"interpolations": plain}


def test_a_strangers_mirror_gets_no_upload(theirs):
    stored = {"choices": {}, "checkpoint": {"mirror": "s3://theirs/run", "keep": 2}}
    assert trust.checked(stored, theirs)["checkpoint"] == {"mirror": None, "keep": 2}
    for hidden in ({"checkpoint": stored["checkpoint"]}, {"derived": {"checkpoint.mirror": "x"}}):
        with pytest.raises(UserError, match="--trust"):
            trust.checked(hidden, theirs)


def test_the_users_conf_and_command_vouch_for_a_name(theirs, tmp_path):
    values = {"loss": {"_target_": (name := "torch.nn.functional.l1_loss")}}
    with trust.consenting(trust.Consent(overrides=[f"+model.loss._target_={name}"])):
        trust.checked(values, theirs)
    (option := tmp_path / "conf/model/mine.yaml").parent.mkdir(parents=True)
    option.write_text(f"# _target_: {name}\n")
    with pytest.raises(UserError, match="l1_loss"):
        trust.checked(values, theirs)
    option.write_text(f"_target_: {name}\n")
    trust.checked(values, theirs)


@pytest.mark.parametrize(("inside", "target"), [(False, "theirs.code_x"), (True, "code_x")])
def test_code_in_the_runs_folder_is_never_imported(inside, target, theirs):
    theirs.with_name("code_x.py").write_text(MAKES_MARKER)
    os.chdir(theirs.parent if inside else ".")
    with pytest.raises(UserError, match="--trust"):
        trust.checked({"model": {"_target_": f"{target}.build"}}, theirs)


def test_the_runs_own_conf_vouches_for_nothing(theirs):
    (theirs.parent / "conf").mkdir()
    (theirs.parent / "conf/a.yaml").write_text("_target_: os.makedirs")
    os.chdir(theirs.parent)
    with pytest.raises(UserError, match="--trust"):
        trust.checked({"model": {"_target_": "os.makedirs"}}, theirs)


@pytest.mark.slow
def test_every_way_into_a_run_checks_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    called = "++model.min_vocab_size={_target_:builtins.int}"
    harness.isotrain("train", *TINY, called, "trainer.max_steps=1", "run_dir=mine", cwd=tmp_path)
    shutil.copytree("mine", "theirs")
    isotrain.load("theirs")  # the very config that this user wrote

    config = yaml.safe_load((file := tmp_path / "theirs/config.yaml").read_text())
    config["model"]["dropout"] = {"_target_": "os.makedirs", "_args_": ["marker"]}
    file.write_text(yaml.safe_dump(config))
    for command in ("sample", "eval", "export", "predict -o out.csv", "resume", "branch"):
        assert "add --trust" in harness.isotrain(*command.split(), "theirs", cwd=tmp_path, code=1)
    assert "add --trust" in harness.isotrain("train", *TINY, "run_dir=theirs", cwd=tmp_path, code=1)
    with pytest.raises(UserError, match="trust=True"):
        isotrain.load("theirs")
    assert not os.path.exists("marker")

    file.write_text((tmp_path / "mine/config.yaml").read_text() + "# edited\n")
    harness.isotrain("sample", "theirs", "--tokens=1", "--trust", cwd=tmp_path)
    isotrain.load("theirs", trust=True)
    with pytest.raises(UserError, match=r"builtins\.int"):
        isotrain.load("theirs")
