"""A project in which the manual runs quickly: tiny models, and the files that it names."""

import gzip
import json
import shutil

import numpy as np
import torch
from omegaconf import OmegaConf

from isotrain import build
from isotrain.config.compose import compose
from isotrain.data.stories import stories
from tests.data.files import jsonl, pictures, write
from tests.harness import ROOT

SMALLER = {
    "train": {"trainer": {"batch_size": 8, "eval_samples": 16}},
    "model/gpt": {"layers": 1, "heads": 2, "width": 16},
    "model/resnet": {"widths": [4]},
    "data/text": {"seq_len": 8},
    **{f"experiment/{n}": {"trainer": {"batch_size": 2}} for n in ("finetune", "lora", "hf_dpo")},
}
HUB = {
    "HuggingFaceTB/SmolLM2-135M": ("llama", "AutoModelForCausalLM"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", "AutoModelForCausalLM"),
    "distilbert/distilgpt2": ("gpt2", "AutoModelForCausalLM"),
    "openai-community/gpt2": ("gpt2", "AutoModelForCausalLM"),
    "distilbert/distilbert-base-uncased": ("distilbert", "AutoModelForMaskedLM"),
}


def write_project(root, max_steps):
    shutil.copytree(ROOT / "conf", root / "conf")
    for script in "train.py", "sweep.py":
        shutil.copy(ROOT / script, root)
    for name, values in SMALLER.items():
        file = root / "conf" / f"{name}.yaml"
        package = "# @package _global_\n" * name.startswith("experiment/")
        length = {"trainer": {"max_steps": max_steps}} if "trainer" in values else {}
        text = OmegaConf.to_yaml(OmegaConf.merge(OmegaConf.load(file), values, length))
        file.write_text(package + text.replace("- logger: wandb", "- logger: none"))
    write(root, _files())
    model = build.model(compose([], str(root / "conf")), {"vocab_size": 256, "seq_len": 8})
    torch.save({"state_dict": model.state_dict(prefix="net.")}, root / "last.ckpt")


def write_hub(root):
    """Folders that are found before the hub's models of the same names."""
    from tests.models import tiny

    for name, (kind, auto) in HUB.items():
        context = {"n_positions" if kind == "gpt2" else "max_position_embeddings": 1024}
        tiny.save(root / name, kind, auto, tokenizer=True, **context)


def _files():
    def reviews(first):
        rows = (
            f"review {n},{['bad', 'good'][n % 2]},{1 + n % 5}\n" for n in range(first, first + 60)
        )
        return "text,label,stars\n" + "".join(rows)

    def chat(n):
        turns = {"user": f"Double {n}.", "assistant": str(2 * n)}
        return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}

    text, numbers = stories(20), range(60)
    documents = jsonl({"text": part, "body": part} for part in text.split("\n\n"))
    labelled = [{"text": f"film {n}", "label": n % 2} for n in numbers]
    return {
        **dict.fromkeys(["corpus.txt", "input.txt", "notes.txt", "books/a.txt"], text),
        "shards/0.jsonl.gz": gzip.compress(documents.encode()),
        "held_out.jsonl": documents,
        "nanoGPT/data/openwebtext/train.bin": np.array(list(text.encode()), "<u2").tobytes(),
        "chats.jsonl": jsonl(map(chat, numbers)),
        "pairs.jsonl": jsonl({"prompt": f"{n}?", "response": f"{n}."} for n in numbers),
        "preferences.jsonl": jsonl(
            {"prompt": f"{n}?", "chosen": "Yes", "rejected": "No"} for n in numbers
        ),
        "alpaca.json": json.dumps([{"instruction": f"{n}?", "output": f"{n}."} for n in numbers]),
        "export.csv": "".join(["prompt\tresponse\n", *(f"{n}?\tŁódź\n" for n in numbers)]).encode(
            "cp1250"
        ),
        **{name: reviews(100 * n) for n, name in enumerate(["reviews.csv", "dev.csv", "new.csv"])},
        "stanfordnlp/imdb/train.jsonl": jsonl(labelled),
        **pictures("photos/cat", "photos/dog"),
    }
