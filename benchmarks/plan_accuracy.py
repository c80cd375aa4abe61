"""Set the estimate of `isotrain plan` beside the measured peak of real runs.

    python benchmarks/plan_accuracy.py                  3 models x 3 optimizers x 5 layouts
    python benchmarks/plan_accuracy.py --models gpt --optimizers adamw precision=bf16
    python benchmarks/plan_accuracy.py --computed       the tables of large models; runs nothing

Each run is the real trainer on fresh workers: two updates, an evaluation and a save.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from isotrain.commands.planning.empty_model import EmptyModel
from isotrain.commands.planning.estimate import NAMES, Estimator, Layout
from isotrain.commands.planning.report import planned_job
from isotrain.config.compose import compose
from isotrain.zero import format_size
from tests.commands.planning.measure import compare, paper_figures

COMMON = "num_processes=2 trainer.batch_size=8 trainer.micro_batch_size=2 data.val_fraction=0.002"
MODELS = {
    "gpt": "model.layers=6 model.width=192",
    "hf": "model=hf_causal_lm model.name={folder} data.tokenizer=bytes trainer.batch_size=4",
    "resnet": "model=resnet data=images model.widths=[32,64,128] model.depth=2",
}
CLUSTER = (
    "device=cuda sharding=auto precision=bf16_weights data.seq_len=2048 +model.vocab_size=50304"
)
LARGE = {
    "124M": "model=gpt_124m",
    "1B": "model=gpt_1b",
    "7B": "model=gpt_7b",
    "70B": "model=gpt_7b model.layers=86 model.width=8192 model.heads=64",
}


def save_llama(folder):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 6}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(vocab_size=4096, **sizes, **heads)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def accuracy(args):
    rows, errors = [], []
    with tempfile.TemporaryDirectory() as folder:
        if "hf" in args.models:
            save_llama(folder)
        for model, optimizer in itertools.product(args.models, args.optimizers):
            overrides = f"{COMMON} {MODELS[model]} optimizer={optimizer}".format(folder=folder)
            found = compare([*overrides.split(), *args.overrides], args.layouts)
            cells = dict.fromkeys(args.layouts, "refused")
            for name, (estimate, peak) in found.items():
                errors.append(estimate / peak - 1)
                cells[name] = f"{peak / 2**20:.1f} ({errors[-1]:+.1%})"
            rows.append([model, optimizer, *cells.values()])
            print("measured:", *rows[-1], flush=True)
    print("\nThe measured peak in MiB, and how far the estimate is from it:\n")
    table(["Model", "Optimizer", *args.layouts], rows)
    print(f"{len(errors)} runs, from {min(errors):+.1%} to {max(errors):+.1%}.")


def computed():
    rows = []
    for size, model in LARGE.items():
        overrides = f"{model} {CLUSTER}"
        job = planned_job(compose(overrides.split()))
        empty = EmptyModel(job)
        for job.num_processes in (1, 8, 64, 1024):
            job.config.trainer.batch_size = 2 * job.num_processes
            estimator = Estimator(empty, job.config)
            totals = [estimator.estimate(Layout(name, 1, True)).total for name in NAMES[1:]]
            rows.append([size, f"{job.num_processes:,}", *map(format_size, totals)])
    table(["Model", "Ranks", *NAMES[1:]], rows)
    figures = paper_figures()
    table(["GB", *NAMES[:4]], [[k, *(f"{n / 1e9:.1f}" for n in v)] for k, v in figures.items()])


def table(head, rows):
    for row in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def main():
    def names(text):
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--models", type=names, default=list(MODELS))
    parser.add_argument("--optimizers", type=names, default=["adamw", "adafactor", "sgd"])
    parser.add_argument("--layouts", type=names, default=NAMES)
    parser.add_argument("--computed", action="store_true")
    args = parser.parse_intermixed_args()
    torch.set_num_threads(1)  # so that workers can be forked
    computed() if args.computed else accuracy(args)


if __name__ == "__main__":
    main()
