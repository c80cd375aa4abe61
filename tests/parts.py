"""The parts that a fork may delete, as docs/architecture.md lists them, and which are gone."""

import os
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src/isotrain"
# A module of each part. The table in the docs has all its files.
PARTS = {
    "gpt": "models/gpt.py",
    "resnet": "models/resnet.py",
    "hf_models": "models/hf.py",
    "text": "data/text.py",
    "records": "data/pairs.py",
    "images": "data/images.py",
    "hf_data": "data/hf.py",
    "planning": "commands/planning/__init__.py",
    "sweeping": "commands/sweeping/__init__.py",
}
MISSING = {part for part, module in PARTS.items() if not (PACKAGE / module).exists()}
# Tests that are about a part. A single test says so with `needs`.
TESTS_NEED = {
    "commands/planning": "planning",
    "commands/sweeping": "sweeping",
    "data/test_chat.py": "records",
    "data/test_hf.py": "hf_data text records images",
    "data/test_images.py": "images",
    "data/test_parallel.py": "text records",
    "data/test_released.py": "text records images",
    "data/test_sequences.py": "records",
    "data/test_splits.py": "text records images",
    "data/test_text.py": "text",
    "data/test_tokenizers.py": "text records",
    "data/test_training.py": "text records images resnet",
    "models/test_gpt.py": "gpt",
    "models/test_head_loss.py": "gpt planning",
    "models/test_hf.py": "hf_models",
    "models/test_hf_losses.py": "hf_models records gpt planning",
    "models/test_large_vocabulary.py": "gpt text hf_models records planning",
    "models/test_recipes.py": "hf_models records resnet images",
    "models/test_resnet.py": "resnet images",
    "commands/test_predict.py": "records gpt",
    "optim/test_groups.py": "gpt",
    "orders/test_mix.py": "text records",
    "release": " ".join(PARTS),
    "test_gpu_check.py": "gpt text hf_models records planning",
}
_ASKS_FOR = {
    "planning": r"plan|(sharding|optimizer)=auto|memory_limit=.*",
    "sweeping": r"sweep|.*\bsweep\.py",
    "records": r"data=(pairs|chat|labelled)",
    "images": r"data=images",
    "resnet": r"model=resnet",
}


def needs(*parts):
    assert set(parts) <= PARTS.keys()
    gone = sorted(MISSING.intersection(parts))
    return pytest.mark.skipif(bool(gone), reason=f"this fork has no {', '.join(gone)}")


def skip_unless_possible(arguments):
    """A test goes as far as the first command that asks for a deleted part."""
    for part, pattern in _ASKS_FOR.items():
        if part in MISSING and any(re.fullmatch(pattern, str(word)) for word in arguments):
            pytest.skip(f"this fork has no {part}")


def left_out():
    return [path for path, parts in TESTS_NEED.items() if MISSING.intersection(parts.split())]


def offer_stand_ins():
    """Hydra then finds model=gpt and data=text in stand_ins/conf, if the fork has none."""
    if MISSING & {"gpt", "text"}:
        folders = [str(ROOT / "tests/stand_ins"), str(ROOT)]
        sys.path[:0] = folders
        inherited = filter(None, [os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join([*folders, *inherited])


def documented_files():
    """Each part's patterns in the docs, from the project's root."""
    page = (ROOT / "docs/architecture.md").read_text()
    table = page.partition("## What a fork can delete")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \|(.*)\|(.*)\|$", table, re.M)
    return {
        part: [f"src/*/{path}" for path in re.findall("`(.+?)`", source)]
        + re.findall("`(.+?)`", others)
        for part, source, others in rows
    }
