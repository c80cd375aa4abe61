"""The examples of research code, as their docstrings run them."""

from unittest import mock

import pytest

from tests.checkpoint.lives import layout
from tests.harness import ROOT, curve, isotrain, summary

CODEBOOK = ["--config-dir=conf", "experiment=codebook", "logger=none", "device=cpu", "data.size=16"]


@pytest.mark.slow
def test_the_codebook_learns_and_is_the_same_on_any_layout(tmp_path):
    train = ["train", *CODEBOOK, "exact=true", "trainer.max_steps=30", "trainer.eval_every=10"]
    for name, own in {"one": [], "three": ["sharding=zero", "num_processes=3"]}.items():
        isotrain(*train, *own, f"run_dir={tmp_path / name}", cwd=ROOT / "examples/codebook")
    losses, facts = curve(tmp_path / "one", "val/loss_image"), summary(tmp_path / "one")
    assert losses[30] < 0.8 * losses[10] and facts["val/codes_used"] > 32
    assert facts["weights_sha256"] == summary(tmp_path / "three")["weights_sha256"]


@pytest.mark.slow
def test_the_codebook_passes_verify_and_can_be_planned():
    assert "DIFFERS" not in isotrain("verify", *CODEBOOK, cwd=ROOT / "examples/codebook")
    assert "cannot be traced" not in isotrain("plan", *CODEBOOK, cwd=ROOT / "examples/codebook")


def example(name, tmp_path):
    """A small run of it. The t5 is a tiny one with random weights."""
    own = ["--config-dir=conf", f"experiment={name}", "logger=none", "device=cpu"]
    own += ["trainer.batch_size=8", "trainer.micro_batch_size=3", "trainer.eval_samples=8"]
    if name == "seq2seq":
        pytest.importorskip("transformers")
        from tests.models import tiny

        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
        with mock.patch.dict(tiny.SETTINGS, t5=sizes | {"decoder_start_token_id": 0}):
            folder = tiny.save(tmp_path / "t5", "t5", "AutoModelForSeq2SeqLM", tokenizer=True)
        own.append(f"model.name={folder}")
    return [*own, "trainer.max_steps=3"]


RESULTS = {
    "gan": "val/distance",
    "diffusion": "val/distance",
    "contrastive": "val/accuracy",
    "dpo": "val/accuracy",
    "grpo": "val/reward",
    "seq2seq": "val/exact_match",
}
NAMES = [name for name in RESULTS if (ROOT / "examples" / name).exists()]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_an_example_trains_at_stage_3(name, tmp_path):
    overrides = [*example(name, tmp_path), *layout("zero3", 2), f"run_dir={tmp_path}/run"]
    isotrain("train", *overrides, cwd=ROOT / "examples" / name)
    assert list(curve(tmp_path / "run", RESULTS[name]))[-1] == 3
    assert curve(tmp_path / "run", "grad_norm")[3] > 0
    pictures = list(tmp_path.glob("run/media/samples/*3.png"))
    assert len(pictures) == (name in ("gan", "diffusion"))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_an_example_passes_verify_and_can_be_planned(name, tmp_path):
    overrides, folder = example(name, tmp_path), ROOT / "examples" / name
    assert "does not change" in isotrain("verify", *overrides, cwd=folder, timeout=400)
    planned = isotrain("plan", *overrides, cwd=folder)
    assert "cannot be traced" not in planned
    assert ("leave out evaluation" in planned) == (name == "seq2seq")  # which generates there
