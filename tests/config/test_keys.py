"""Keys and groups of the user's own, interpolations, and what they mean for a resume."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from isotrain.config.compose import compose
from isotrain.config.interpolations import relocate
from isotrain.config.saved import apply_overrides
from isotrain.errors import UserError
from isotrain.runs.resume import check_resume, differences
from tests.toys import toy


@pytest.fixture
def conf(tmp_path):
    files = {
        "paths/laptop": "data: /laptop\ncorpus: ${.data}/a.txt\nweights: /w",
        "paths/cluster": "data: /cluster\ncorpus: ${.data}/a.txt\nweights: /big",
        "experiment/bare": "trainer:\n  max_steps: 3",
        "experiment/bare_defaults": "defaults:\n  - override /optimizer: sgd",
    }
    for name, text in files.items():
        (file := tmp_path / f"{name}.yaml").parent.mkdir(exist_ok=True)
        file.write_text(text)
    return str(tmp_path)


def test_a_key_of_the_users_own_is_recorded_and_counts_where_it_is_used():
    narrow, wide = (compose([f"+width={n}", "model.width=${width}"]) for n in (16, 32))
    assert (narrow.model["width"], narrow.plain()["width"]) == (16, 16)
    assert list(differences(wide, narrow)) == ["model.width"]
    assert apply_overrides(narrow, ["width=32"]) == wide
    assert differences(compose(["+notes=second"]), compose(["+notes=first"])) == {}


@pytest.mark.parametrize(
    ("override", "meant"),
    [
        ("+sed=1", "seed"),
        ("+trainr.max_steps=5", "trainer"),
        ("+max_steps=5", "trainer.max_steps"),
        ("+optimiser=sgd", "optimizer"),
        ("+optim.lr=0.1", "optimizer"),
        ("+batchsize=4", "trainer.batch_size"),
    ],
)
def test_a_misspelt_built_in_key_is_still_caught(override, meant):
    for attempt in (lambda: compose([override]), lambda: apply_overrides(compose([]), [override])):
        with pytest.raises(UserError, match=f"Did you mean '{meant}'"):
            attempt()


def test_a_key_that_is_used_may_resemble_a_built_in_one():
    assert compose(["+speed=0.5", "optimizer.lr=${speed}"]).optimizer["lr"] == 0.5


def test_a_paths_group_locates_files_and_changes_no_experiment(conf):
    uses = ["data.path=${paths.corpus}", "+size=s", "+model.vocab='${paths.weights}/${size}'"]
    laptop, cluster = (compose([f"+paths={name}", *uses], conf) for name in ("laptop", "cluster"))
    assert (cluster.data["path"], cluster.model["vocab"]) == ("/cluster/a.txt", "/big/s")
    assert differences(cluster, laptop) == {}
    assert apply_overrides(laptop, ["paths=cluster"], conf) == cluster
    assert apply_overrides(laptop, ["paths.data=/new"]).data["path"] == "/new/a.txt"
    for other in ("size=xl", "model.vocab='${paths.weights}/xl'", "model.vocab=/elsewhere"):
        assert list(differences(apply_overrides(laptop, [other]), laptop)) == ["model.vocab"]


def test_a_data_sets_own_path_arguments_may_change():
    here, there = (compose([*toy(), f"+data.root=/{a}", f"+data.split={a}"]) for a in "ab")
    assert list(differences(there, here)) == ["data.split"]


@pytest.mark.parametrize("given", [[], ["run_dir=named"]])
def test_both_names_of_the_run_folder_agree_and_move_with_it(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uses = ["+model.a=${run_dir}/x", "+model.b=${hydra:runtime.output_dir}/x"]
    config = compose([*uses, *given])
    assert os.path.relpath(config.run_dir).startswith("named" if given else "outputs/")
    assert config.model["a"] == config.model["b"] == f"{config.run_dir}/x"
    moved = relocate(config, "/moved")
    assert moved.model["a"] == moved.model["b"] == "/moved/x"
    assert differences(moved, config) == {}
    assert os.listdir() == []


def test_a_swapped_group_resolves_against_the_runs_own_values():
    saved = compose(["model=hf_causal_lm", "model.name=owner/name"])
    assert apply_overrides(saved, ["data=pairs"]).data["tokenizer"] == "owner/name"
    assert apply_overrides(compose([]), ["data=pairs"]).data["tokenizer"] == "bytes"
    assert apply_overrides(saved, ["data=pairs", "data.tokenizer=x"]).data["tokenizer"] == "x"


def test_an_argument_that_a_stored_config_lacks_had_its_default():
    saved = compose([])
    del saved.model["min_vocab_size"]
    assert differences(compose([]), saved) == differences(saved, compose([])) == {}
    changed = differences(compose(["model.min_vocab_size=9"]), saved)
    assert list(changed.values()) == ["model.min_vocab_size: 0 (the default) -> 9"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["experiment=bare"], "must begin with the line `# @package _global_`"),
        (["experiment=bare_defaults"], "must begin with the line `# @package _global_`"),
        (["model.width=${nope}"], "model.width=${nope}: there is no key 'nope'"),
        (["model.width=${model.layer}"], "Did you mean 'model.layers'"),
        (["model.width=${nope:1}"], "model.width=${nope:1}: Unsupported interpolation type"),
        (["model.width=${oc.env:NOT_SET}"], "NOT_SET"),
        (["model.width=${model.width}"], "model.width=${model.width}: "),
        (["model.width=???"], "model.width"),
        (["run_dir=${nope}"], "run_dir=${nope}: "),
        (["hydra/sweeper=optuna"], "sweep.py"),
        (["optimizer=null"], "name of an option"),
        (["+format=png"], "another name"),
    ],
)
def test_a_message_names_the_cause(overrides, message, conf):
    with pytest.raises(UserError) as caught:
        compose(overrides, conf)
    assert message in str(caught.value)
    assert "None" not in str(caught.value)


def test_a_choice_does_not_pass_for_a_location():
    nested = ["+size=s", "+paths={root:/w,vocab:'${.root}/${size}'}", "+model.vocab=${paths.vocab}"]
    saved = compose(nested)
    assert differences(apply_overrides(saved, ["paths.root=/v"]), saved) == {}
    assert list(differences(apply_overrides(saved, ["size=xl"]), saved)) == ["model.vocab"]
    assert differences(saved, compose(["+model.vocab=/old/s"])) == {}
    assert list(differences(saved, compose(["+model.vocab=/w/xl"]))) == ["model.vocab"]


def test_a_resume_grows_through_a_users_key():
    saved = compose([*toy(), "+data.root=/a", "+steps=6", "trainer.max_steps=${steps}"])
    overrides = ["steps=8", "data.root=/b"]
    (grown,) = check_resume(apply_overrides(saved, overrides), saved, overrides)
    assert "from 6 to 8" in grown


def test_the_run_folder_follows_run_dir_and_not_what_it_was_named_after():
    saved = compose(["+name=a", "run_dir=/runs/${name}", "+model.out=${run_dir}"])
    assert apply_overrides(saved, ["name=b"]).model["out"] == "/runs/a"
    assert apply_overrides(saved, ["run_dir=/new"]).model["out"] == "/new"
    assert compose(["+stage=a", "hydra.sweep.subdir=${stage}"]).user_keys == {"stage": "a"}


def test_threads_may_compose_at_once():
    with ThreadPoolExecutor(3) as pool:
        configs = pool.map(compose, [[f"seed={seed}"] for seed in range(6)])
    assert [config.seed for config in configs] == list(range(6))
