import json

import pytest

from isotrain.config import secrets, targets
from isotrain.config.compose import compose
from isotrain.config.saved import apply_overrides
from isotrain.errors import UserError
from isotrain.runs.resume import differences

TOKEN = "made-up-0123456789"


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    for name, value in {"TOKEN": TOKEN, "RATE": "3e-4", "FOLDER": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("overrides", "given"),
    [
        (["+data.x=${oc.env:TOKEN}"], TOKEN),
        (["+data.x=${oc.env:TOKEN,none}"], TOKEN),
        (["+data.x='Bearer ${oc.env:TOKEN}'"], f"Bearer {TOKEN}"),
        (["+keys.hub=${oc.env:TOKEN}", "+data.x=${keys.hub}"], TOKEN),
        (["+keys.hub=${oc.env:TOKEN}", "+data.x=${keys}"], {"hub": TOKEN}),
        (["+data.x=[a,${oc.env:TOKEN}]"], ["a", TOKEN]),
        (["+data.x='${oc.decode:${oc.env:TOKEN}}'"], TOKEN),
        (["+data.x='https://me:${oc.env:TOKEN}@host/a'"], f"https://me:{TOKEN}@host/a"),
    ],
)
def test_text_from_the_environment_reaches_its_constructor_and_nothing_else(overrides, given):
    for config in (compose(overrides), apply_overrides(compose([]), overrides)):
        assert TOKEN not in repr(config) and secrets.variables(config.stored()) == ["TOKEN"]
        for recursive in (True, False):
            node = {"_target_": "builtins.dict", "x": config.data["x"], "_recursive_": recursive}
            assert targets.instantiate(node, "data") == {"x": given}


def test_numbers_paths_and_names_are_stored_as_they_are(tmp_path):
    config = compose(
        [
            "optimizer.lr='${oc.decode:${oc.env:RATE}}'",
            "+model.cache_dir=${oc.env:FOLDER}/not/there/yet",
            "logger.project=${oc.env:TOKEN}",
        ]
    )
    assert config.optimizer["lr"] == 3e-4 and config.logger.project == TOKEN
    assert config.model["cache_dir"] == f"{tmp_path}/not/there/yet"


def test_a_variable_is_missed_only_by_the_node_that_needs_it(monkeypatch):
    config = compose(["+data.x=${oc.env:TOKEN}"])
    monkeypatch.delenv("TOKEN")
    assert differences(apply_overrides(config, ["seed=0"]), config) == {}
    with pytest.raises(UserError, match=r"data\.x needs the environment variable TOKEN"):
        secrets.revealed(config.data, "data")


@pytest.mark.parametrize(
    ("key", "value", "stored"),
    [
        ("url", f"https://me:{TOKEN}@host/a.csv", "https://<masked>@host/a.csv"),
        ("url", f"postgresql://me:a@{TOKEN}@host:5432/db", "postgresql://<masked>@host:5432/db"),
        (
            "url",
            f"https://host/a?v=2&X-Amz-Signature={TOKEN}",
            "https://host/a?v=2&X-Amz-Signature=<masked>",
        ),
        ("url", f"https://host/a?token={TOKEN}&v=2", "https://host/a?token=<masked>&v=2"),
        ("api_key", TOKEN, "<masked>"),
        ("token", TOKEN, "<masked>"),
    ],
)
def test_credentials_are_masked_in_the_config_and_the_command(key, value, stored):
    config = compose([override := f"+data.{key}='{value}'"])
    assert config.data[key] == value and config.stored()["data"][key] == stored
    assert secrets.masked_text(override) == f"+data.{key}='{stored}'"
    assert TOKEN not in json.dumps(config.stored())
    with pytest.raises(UserError, match=f"again: data.{key}="):
        secrets.revealed(config.stored()["data"], "data")


def test_what_only_looks_like_a_credential_stays():
    plain = {"token": "[MASK]", "eos_token": "<|a_rather_long_end_token|>", "key": "label"}
    plain |= {"url": "hf://datasets/owner/name@main/a.csv", "separator": "***"}
    assert secrets.masked(plain) == plain


def test_a_digest_is_salted_and_tells_a_change(monkeypatch):
    first = secrets.digest("TOKEN")
    assert first != secrets.digest("TOKEN") and secrets.is_unchanged("TOKEN", first)
    monkeypatch.setenv("TOKEN", "rotated")
    assert not secrets.is_unchanged("TOKEN", first)


def test_a_value_that_the_release_stored_is_compared_and_never_printed(monkeypatch):
    config, saved = compose(["+data.x=${oc.env:TOKEN}"]), compose([f"+data.x={TOKEN}"])
    assert differences(config, saved) == {}
    monkeypatch.setenv("TOKEN", "rotated")
    assert TOKEN not in differences(config, saved)["data.x"]
