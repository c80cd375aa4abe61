"""Whichever option began a run of the release, the same command still names that experiment."""

import pytest
import yaml
from omegaconf import OmegaConf

from isotrain.config.compose import compose, composing, with_absolute_paths
from isotrain.config.schema import GROUPS
from isotrain.runs import migrate, resume
from isotrain.runs.folder import RunFolder
from tests.release.test_stored import STORED

CONF = STORED / "sweep/conf"
OPTIONS = [
    f"{group}={file.stem}"
    for group in ("model", "data", "optimizer", "scheduler", "experiment", "debug")
    for file in sorted((CONF / group).glob("*.yaml"))
    if file.stem not in ("auto", "mix")
]
OPTIONS += [
    "data=hf data.task=chat",
    "data=hf data.task=images",
    "model=hf_classifier optimizer=muon",
]
OPTIONS += ["data=mix +data.sources={a:{_target_:isotrain.data.pairs.pairs,weight:1}}"]


def released(overrides, folder):
    """The run that the release's own conf/ gave."""
    with composing(overrides, conf=CONF) as composed:
        choices = {group: composed.hydra.runtime.choices.get(group) for group in GROUPS}
        keys = [key for key in composed if key != "hydra"]
        values = OmegaConf.to_container(OmegaConf.masked_copy(composed, keys), resolve=True)
    stored = with_absolute_paths(values) | {"format": 1, "choices": choices}
    (folder / "config.yaml").write_text(yaml.safe_dump(stored))
    return RunFolder(folder).config()


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS)
def test_the_original_command_keeps_the_experiment(option, tmp_path):
    overrides = option.split()
    saved = released(overrides, tmp_path)
    today = migrate.keep_defaults(compose(overrides), saved, overrides)
    assert resume.differences(today, saved) == {}
    assert today.trainer.micro_batch_size == saved.trainer.micro_batch_size


@pytest.mark.parametrize(
    ("option", "key", "earlier", "now"),
    [
        ("model=hf_causal_lm", "optimizer.lr", 3e-3, 5e-5),
        ("data=pairs", "data.overlong", "cut", "refuse"),
        ("data=images", "data.flip", True, False),
    ],
)
def test_a_key_that_the_command_names_is_taken_at_its_word(option, key, earlier, now, tmp_path):
    overrides = [option, f"{key}={now}"]
    saved = released([option], tmp_path)
    changes = resume.differences(migrate.keep_defaults(compose(overrides), saved, overrides), saved)
    assert changes == {key: f"{key}: {earlier} -> {now}"}
