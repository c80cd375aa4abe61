"""Data that the release read rightly keeps its samples, their order and its fingerprint."""

import hashlib
import importlib
import inspect
import json
import struct
import zlib
from pathlib import Path

import pytest

from isotrain.data import as_data
from isotrain.training.seeds import reseed
from tests.data.files import jsonl, notes, pictures, write

ROWS = "text,label\nrain,wet\nsun,dry\nfog,wet\n"
ALPACA = {"prompt_column": "instruction", "response_column": "output", "tokenizer": "characters"}
STORY = "Été à Noël, déjà passé. " * 9 + "“Groß“, sagte er.\n"  # ß“ is valid UTF-8 by chance


def deep(*values):
    """A 2 x 2 PNG of 16 bits, not compressed."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + struct.pack(">2H", *values[i : i + 2]) for i in (0, 2))
    head = b"IHDR" + struct.pack(">2I5B", 2, 2, 16, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, [head, b"IDAT" + zlib.compress(rows, 0), b"IEND"])
    )


def plays(*names):
    return {name: f"The play {name} begins.\n" for name in names}


# name: (data=, files, options). The path is the folder, unless the options give one.
RIGHT = {
    "stories": ("text", {}, {"path": None, "seq_len": 512}),
    "digits": ("pairs", {}, {"path": None, "tokenizer": "characters"}),
    "reviews": ("labelled", {}, {"path": None, "tokenizer": "characters"}),
    "titles": ("text", plays("the train robbery.txt", "blood_test.txt", "dev.md", "a.txt"), {}),
    "deep names": ("text", plays("a.md", "b.md", "c.md", "api/train.md", "api/test.md"), {}),
    "shards": ("text", plays("train-1.txt", "train-2.txt", "extra.txt") | {"e.txt": ""}, {}),
    "glob": ("text", plays("a1/x.txt", "a2/y.txt", "b/z.txt"), {"path": "a[12]/*.txt"}),
    "own val": ("text", plays("train.txt", "more.txt", "val.txt"), {"val_path": "val.txt"}),
    "test alone": ("text", plays("train.txt", "test.txt"), {"path": "test.txt"}),
    "western": ("text", {"a.txt": (STORY * 3).encode("cp1252")}, {"tokenizer": "characters"}),
    "late accent": ("text", {"a.txt": b"plain " * 99_000 + b"caf\xe9"}, {"seq_len": 9999}),
    "odd utf-8": ("text", {"a.txt": "ÉÀÈÇ éàèç \x1b[1m\x07\x08"}, {}),
    "bins": ("text", {"train.bin": bytes(range(40)), "val.bin": bytes(range(9, 29))}, {}),
    "totals": ("labelled", {"a.csv": ROWS + "Total,3\n"}, {}),
    "summed": ("labelled", {"a.csv": "text,label\na,1\nb,0\nc,1\nd,1\nTotal,3\n"}, {}),
    "none": ("labelled", {"a.csv": ROWS + "dusk,none\n"}, {}),
    "codes": ("labelled", {"a.csv": "text,label\na,01\nb,02\nc,10\nd,02\n"}, {}),
    "quoted": ("labelled", {"a.tsv": 'text\tlabel\n"a\nb"\tx\n"c ""d"""\ty\ne\tx\n'}, {}),
    "joined": ("labelled", {"a.csv": ROWS + ROWS}, {}),
    "no input": (
        "pairs",
        {
            "a.json": json.dumps(
                [{"instruction": f"Say {n}", "input": "", "output": n} for n in "abc"]
            )
        },
        ALPACA,
    ),
    "other input": (
        "pairs",
        {"a.jsonl": jsonl({"prompt": n, "input": "x", "response": n} for n in "abc")},
        {},
    ),
    "vehicles": ("images", pictures("car", "train", "test_tube"), {}),
    "validity": ("images", pictures("valid", "invalid"), {}),
    "three": ("images", pictures("train/car", "train/train", "val/train", "test/car"), {}),
    "two": ("images", pictures("train/a", "train/b", "test/a", "test/b"), {}),
    "one": ("images", pictures("train/a", "train/b", "other/a"), {"path": "train"}),
    "16 bits": (
        "images",
        {"a/1.png": deep(0, 9, 300, 4000), "b/1.png": deep(1, 700, 9000, 65535)},
        {},
    ),
}
MISREAD = {
    "split files": ("labelled", {"train.jsonl": notes(0), "test.jsonl": notes(4)}, {}),
    "split folders": ("images", pictures("seg_train/a", "seg_train/b", "seg_test/a"), {}),
    "sum": ("labelled", {"a.csv": ROWS + "sum,dry\n"}, {}),
    "header": ("labelled", {"a.csv": ROWS + "label,text\ndry,wind\n"}, {}),
    "quotes": ("labelled", {"a.tsv": 'text\tlabel\na\tx\n"b\tx\nc\tx\nd"\ty\n'}, {}),
    "input": (
        "pairs",
        {"a.jsonl": jsonl({"instruction": "Say", "input": n, "output": n} for n in "abc")},
        ALPACA,
    ),
    "backup": ("text", plays("a.txt", "a.txt~"), {"path": "a*"}),
    "12 bits": ("images", {"a/1.png": deep(0, 9, 300, 4000), "b/1.png": deep(1, 2, 3, 4)}, {}),
}
# The defaults that it had.
THEN = {"split_method": "shuffled", "keep_overlap": True, "flip": True, "overlong": "cut"}
# What `read` gave at commit e9f3b21.
RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def read(name, folder):
    """The fingerprint, and a hash of every sample in order."""
    kind, files, options = (RIGHT | MISREAD)[name]
    write(folder, files)
    options = {
        "path": ".",
        **(
            {"size": 2}
            if kind == "images"
            else {"seq_len": {"text": 4, "pairs": 512, "labelled": 128}[kind]}
        ),
    } | options
    options |= {k: str(folder / v) for k, v in options.items() if k.endswith("path") and v}
    reader = getattr(importlib.import_module(f"isotrain.data.{kind}"), kind)
    options |= {k: v for k, v in THEN.items() if k in inspect.signature(reader).parameters}
    data = as_data(reader(**options))
    reseed(0)
    batches = [data.collate(list(part)) for part in (data.train, data.val)]
    content = [{key: rows.tolist() for key, rows in batch.items()} for batch in batches]
    return [
        data.fingerprint,
        hashlib.sha256(json.dumps([content, data.info]).encode()).hexdigest()[:16],
    ]


@pytest.mark.parametrize("name", RIGHT)
def test_data_that_was_read_rightly_is_read_as_it_was(name, tmp_path):
    assert read(name, tmp_path) == RELEASED[name]


@pytest.mark.parametrize("name", MISREAD)
def test_data_that_was_misread_has_other_samples_and_another_fingerprint(name, tmp_path):
    assert set(read(name, tmp_path)).isdisjoint(RELEASED[name])
