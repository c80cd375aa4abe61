"""The whole path on a real model: fine-tune, DPO, export, and generate in plain transformers.

python benchmarks/post_training.py path [--updates N] [key=value ...]
python benchmarks/post_training.py memory [key=value ...]

`path` trains on the built-in chats and preferences, which spell numbers, and asks for numbers
that neither holds. `memory` compares a rank's peak under LoRA and QLoRA. Both download the model.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from isotrain.data.sequences import spelled

MODEL = "HuggingFaceTB/SmolLM2-135M"
ASKED = (13, 207, 1237, 9876)  # the data has multiples of 7, and the two numbers after some


def isotrain(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "isotrain", *map(str, words)], check=True)


def train(run: Path, *overrides: str) -> dict:
    common = [f"model.name={MODEL}", "logger=none", "trainer.eval_samples=32", "checkpoint.keep=1"]
    isotrain("train", *common, *overrides, f"run_dir={run}")
    return json.loads((run / "summary.json").read_text())


def path(folder: Path, updates: int, overrides: list[str]) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    overrides = [f"trainer.max_steps={updates}", "trainer.batch_size=8", *overrides]
    tuned = train(folder / "tuned", "experiment=finetune", "data=chat", *overrides)
    dpo = train(folder / "dpo", "experiment=hf_dpo", f"init_from={folder / 'tuned'}", *overrides)
    isotrain("export", folder / "dpo")

    model = AutoModelForCausalLM.from_pretrained(folder / "dpo/export")
    tokenizer = AutoTokenizer.from_pretrained(folder / "dpo/export")
    print(f"\n{MODEL}, {updates} updates each. Fine-tuning: val/loss {tuned['val/loss']:.3f}.")
    print(f"DPO: val/loss {dpo['val/loss']:.3f}, val/accuracy {dpo['val/accuracy']:.2f}.")
    print(f"| Number | The export, in {model.dtype} | Right | Stopped |\n|---|---|---|---|")
    for number in ASKED:
        chat = [{"role": "user", "content": f"Spell {number}."}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0]
        new = ids[prompt["input_ids"].size(1) :]
        answer = tokenizer.decode(new, skip_special_tokens=True).strip()
        print(f"| {number} | {answer!r} | {answer == spelled(number)} | {len(new) < 20} |")


def memory(folder: Path, overrides: list[str]) -> None:
    short = ["trainer.max_steps=3", "trainer.batch_size=4", "trainer.eval_samples=4"]
    layouts = {"ddp": ["sharding=ddp"], "stage 3": ["sharding=zero", "sharding.stage=3"]}
    rows = []
    for name, layout in layouts.items():
        peaks = []
        for quantize in ("null", "nf4"):
            options = [*short, *layout, "num_processes=2", f"model.quantize={quantize}", *overrides]
            summary = train(folder / f"{name}-{quantize}", "experiment=lora", *options)
            peaks.append(summary["peak_memory"] / 2**20)
        plain, small = peaks
        rows.append(f"| {name} | {plain:,.0f} MiB | {small:,.0f} MiB | {small / plain:.2f} |")
    print("\n| | LoRA | QLoRA | Ratio |\n|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("case", choices=["path", "memory"])
    parser.add_argument("--updates", type=int, default=100)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as temporary:
        if args.case == "path":
            path(Path(temporary), args.updates, args.overrides)
        else:
            memory(Path(temporary), args.overrides)
