"""The examples of research code, as their docstrings run them."""

import pytest

from tests.harness import ROOT, curve, isotrain, summary

CODEBOOK = ["--config-dir=conf", "experiment=codebook", "logger=none", "device=cpu", "data.size=16"]


def test_the_codebook_learns_and_is_the_same_on_any_layout(tmp_path):
    train = ["train", *CODEBOOK, "exact=true", "trainer.max_steps=30", "trainer.eval_every=10"]
    for name, layout in {"one": [], "three": ["sharding=zero", "num_processes=3"]}.items():
        isotrain(*train, *layout, f"run_dir={tmp_path / name}", cwd=ROOT / "examples/codebook")
    losses, facts = curve(tmp_path / "one", "val/loss_image"), summary(tmp_path / "one")
    assert losses[30] < 0.8 * losses[10] and facts["val/codes_used"] > 32
    assert facts["weights_sha256"] == summary(tmp_path / "three")["weights_sha256"]


@pytest.mark.slow
def test_the_codebook_passes_verify_and_can_be_planned():
    assert "DIFFERS" not in isotrain("verify", *CODEBOOK, cwd=ROOT / "examples/codebook")
    assert "cannot be traced" not in isotrain("plan", *CODEBOOK, cwd=ROOT / "examples/codebook")
