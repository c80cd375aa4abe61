"""Each command of the manual runs as it is written, in its page's order, and each link leads on."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from isotrain.config.compose import compose
from isotrain.config.overrides import is_sweep
from tests.doc_project import write_hub, write_project
from tests.harness import ROOT, isotrain

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OWN_TEST = {"your-own": "tests/test_tutorial.py runs it, with the files that it has you write"}
CANNOT_RUN = {
    r"cluster=slurm|^s(batch|run) ": "needs SLURM",
    r"^(torchrun|accelerate) .*HOST": "needs several machines",
    r"\b(s3|gs)://": "needs an object store",
    r"^git |^pip install ": "needs a checkout or the network",
    r"^make ": "CI runs the Makefile's targets",
}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
OURS = re.compile(r"(isotrain|python (train|sweep)\.py) ")


def commands(page):
    """Every line of a shell block, and our own commands in any other."""
    return [
        line
        for language, block in FENCE.findall(page.read_text())
        for line in map(str.strip, block.replace("\\\n", "").splitlines())
        if OURS.match(line) or (language in ("bash", "sh") and shlex.split(line, comments=True))
    ]


def as_a_shell_splits(line, cwd, env):
    shell = ["bash", "-c", f"printf '%s\\0' {line}"]
    return subprocess.check_output(shell, cwd=cwd, env=env, text=True, timeout=60).split("\0")[:-1]


def obstacle(line):
    return next((why for pattern, why in CANNOT_RUN.items() if re.search(pattern, line)), None)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    pytest.importorskip("transformers")
    write_hub(folder := tmp_path_factory.mktemp("hub"))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if commands(p)], ids=lambda page: page.stem)
def test_the_commands_of_a_page(page, tmp_path, request):
    if page.stem in OWN_TEST:
        pytest.skip(OWN_TEST[page.stem])
    lines = [line for line in commands(page) if not obstacle(line)]
    # Runs are short, but pass each update that the page counts on.
    named = re.findall(r"(?:pause_at=|warmup_steps=|--checkpoint |--update )(\d+)", " ".join(lines))
    write_project(cwd := tmp_path, max_steps=max(map(int, named), default=0) + 10)
    if re.search(r"hf_|finetune|lora|HuggingFaceTB/|openai-community/", " ".join(lines)):
        shutil.copytree(request.getfixturevalue("hub"), cwd, dirs_exist_ok=True)
    env = {"HOME": str(cwd), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for line in lines:
        print(f"$ {line}")
        program, *words = shlex.split(line, comments=True)
        if OURS.match(line) and not {"|", ">", "&&"} & set(words):
            isotrain(*as_a_shell_splits(line, cwd, env)[1:], cwd=cwd, env=env, timeout=400)
        elif program == "cd" and len(words) == 1:
            cwd /= words[0]
        elif program == "export":
            env |= dict(word.split("=", 1) for word in words)
        else:
            shell = ["bash", "-o", "pipefail", "-c", line]
            subprocess.run(shell, cwd=cwd, env=os.environ | env, check=True, timeout=400)


@pytest.mark.parametrize(
    "line",
    [
        pytest.param(line, id=f"{page.stem}: {line[:40]}")
        for page in PAGES
        for line in filter(obstacle, commands(page))
    ],
)
def test_a_command_that_cannot_run_here_is_only_composed(line):
    if found := re.search(r"(?:train\.py|sweep\.py|isotrain train|isotrain sweep) (.*)", line):
        words = shlex.split(found[1], comments=True) if not line.startswith(("make", "git")) else []
        compose([word for word in words if not (is_sweep(word) or word.startswith("sweep"))])
    pytest.skip(obstacle(line))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("CHANGELOG.md")], ids=lambda page: page.stem)
def test_links_and_make_targets_exist(page):
    text, broken = page.read_text(), []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", text)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:`|^)make ([a-z-]+)(?=`| [A-Z]| +#|$)", text, re.M)) <= set(targets)
