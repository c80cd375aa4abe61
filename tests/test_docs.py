"""The documented commands run, at a small size. The tutorial's have a test of their own."""

import re

import pytest

from isotrain.config.compose import compose
from isotrain.config.overrides import is_sweep
from tests.harness import ROOT, commands_on, isotrain
from tests.toys import TINY

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These name the reader's own files, the Hugging Face hub or a cluster.
OUTSIDE = re.compile(r"data\.path=|experiment=(finetune|lora)|=hf_|outputs/tuned|cluster=slurm")
SMALL = [*TINY, "trainer.max_steps=2", "scheduler.warmup_steps=1"]
FEWER = {"sweep": ["sweep.trials=2"], "verify": ["--updates=1"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if commands_on(p.read_text()) and p.stem != "your-own"],
    ids=lambda p: p.stem,
)
def test_the_commands_of_a_page(page, tmp_path):
    for program, command, *arguments in commands_on(page.read_text()):
        arguments = [argument.replace("RUN_DIR", "outputs/a") for argument in arguments]
        name = command.removesuffix(".py")
        if OUTSIDE.search(" ".join(arguments)):
            if name in ("train", "sweep"):
                compose([a for a in arguments if not (is_sweep(a) or a.startswith("sweep"))])
            continue
        if name in ("train", "sweep", "verify"):
            arguments += SMALL + FEWER.get(name, [])
        isotrain(ROOT / command if program == "python" else command, *arguments, cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    broken = [link for link in links if not (page.parent / link).exists()]
    assert broken == []
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:`|^)make ([a-z-]+)(?=`| [A-Z]| +#|$)", text, re.M)) <= set(targets)
