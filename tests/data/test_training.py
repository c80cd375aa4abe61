"""Each data set through the real command."""

import csv
import gzip
import json
import re

import pytest

from isotrain import build
from isotrain.config.compose import compose
from isotrain.data.stories import stories
from isotrain.launch.ranks import Ranks
from tests.data.files import notes, write
from tests.harness import assert_same_curves, curve, isotrain

SHORT = ["logger=none", "trainer.max_steps=4", "trainer.log_every=1", "trainer.batch_size=10"]
GPT = ["model.layers=1", "model.width=32", "model.heads=2", "trainer.micro_batch_size=4"]


def losses(run_dir, *overrides):
    output = isotrain("train", *SHORT, *overrides, f"run_dir={run_dir}")
    return curve(run_dir, "train/loss"), curve(run_dir, "val/loss"), output


def test_a_messy_file_gives_the_curve_of_the_clean_one(tmp_path):
    rows = [tale.replace("e", "é", 1).split(". ", 1) for tale in stories(30).split("\n\n")[1::2]]
    clean, messy = tmp_path / "clean.jsonl", tmp_path / "mes données (2).CSV.gz"
    clean.write_text("\n".join(json.dumps({"prompt": a, "response": b}) for a, b in rows))
    with gzip.open(messy, "wt", encoding="cp1252", newline="\r\n") as stream:
        writer = csv.writer(stream, delimiter=";", lineterminator="\n\n")
        writer.writerows([["Tales, spring export"], [" Prompt", "RESPONSE "], *rows])
    expected = losses(tmp_path / "a", *GPT, "data=pairs", f"data.path={clean}")
    *found, output = losses(tmp_path / "b", *GPT, "data=pairs", f"data.path={messy}")
    assert tuple(found) == expected[:2] and len(found[0]) == 4
    assert output.count("assumed Windows-1252") == 1


def test_prepare_shows_the_samples_that_an_update_trains_on(tmp_path):
    overrides = ["data=labelled", f"data.path={write(tmp_path, {'a.jsonl': notes(0, 30)})}"]
    overrides += ["trainer.batch_size=4", "trainer.micro_batch_size=3"]
    shown = isotrain("prepare", *overrides, "--update", "9")
    config = compose(overrides)
    *_, ninth = build.batches(config, build.data(config), Ranks.alone(), range(9))
    rows = [bytes(row[row > 0].tolist()).decode() for m in ninth for row in m.batch["tokens"]]
    found = re.findall(r"Index (\d+) of.*?(note \d+)", shown, re.S)
    assert sorted(found) == sorted((row[5:], row) for row in rows)


def test_loader_workers_leave_the_curve_of_augmented_images_unchanged(tmp_path):
    task = [
        "data=images",
        "model=resnet",
        "data.size=8",
        "model.widths=[8]",
        "data.val_fraction=0.02",
    ]
    alone = losses(tmp_path / "a", *task)[:2]
    assert losses(tmp_path / "b", *task, "trainer.loader_workers=2")[:2] == alone
    assert losses(tmp_path / "c", *task, "data.shift=0")[0] != alone[0]


def test_pairs_of_uneven_length_give_one_curve_however_they_are_padded(tmp_path):
    task = [*GPT, "data=pairs", "optimizer=sgd", "data.val_fraction=0.01"]
    losses(tmp_path / "a", *task)
    losses(tmp_path / "b", *task, "trainer.micro_batch_size=1", "num_processes=2")
    assert_same_curves(tmp_path / "b", tmp_path / "a")


@pytest.mark.slow
def test_packed_chats_give_one_curve_on_any_layout(tmp_path):
    task = [*GPT, "data=chat", "data.pack=true", "data.seq_len=192", "optimizer=sgd"]
    assert len(losses(tmp_path / "a", *task)[0]) == 4
    sharded = ["num_processes=2", "sharding=zero", "sharding.stage=3"]
    losses(tmp_path / "b", *task, *sharded, "trainer.activation_checkpointing=true")
    assert_same_curves(tmp_path / "b", tmp_path / "a")
