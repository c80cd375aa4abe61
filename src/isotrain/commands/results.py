"""Use what a run has learnt: `isotrain eval`, `export` and `sample`."""

import argparse
import functools
import json
import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain.commands import command_parser
from isotrain.commands.resolve import resolve
from isotrain.config import Config
from isotrain.config.saved import apply_overrides
from isotrain.errors import UserError, suggest
from isotrain.launch import console
from isotrain.launch.console import log
from isotrain.runs.folder import RunFolder
from isotrain.runs.job import Job

if TYPE_CHECKING:
    from isotrain.launch.ranks import Ranks
    from isotrain.runs.weights import Weights
    from isotrain.training.passes import Passes


def open_run(
    parser: argparse.ArgumentParser, arguments: list[str]
) -> tuple[Any, Config, "Weights"]:
    parser.add_argument("--checkpoint", default="last", help="last (default), best, or a step")
    args = parser.parse_intermixed_args(arguments)
    folder = RunFolder(args.run_dir)
    config = apply_overrides(folder.config(), args.overrides, args.config_dir)
    console.setup(speaks=True)

    from isotrain.runs.weights import select_weights

    which = int(args.checkpoint) if args.checkpoint.isdecimal() else args.checkpoint
    weights, summary = select_weights(folder, which), folder.summary
    best = summary.get("best_step", weights.step)
    if which == "last" and summary.get("stopped_early") and best not in (None, weights.step):
        log.warning(f"This uses update {weights.step}. --checkpoint best is update {best}.")
    return args, config, weights


def job_for(config: Config, weights: "Weights") -> Job:
    """A job that holds these weights, on data that they fit."""
    from isotrain.data.node import uses_own_alphabet
    from isotrain.runs.weights import check_same_info

    folder = RunFolder(str(config.run_dir))
    if uses_own_alphabet(config.data) and (folder.path / "tokenizer").exists():
        config.data["tokenizer"] = str(folder.path / "tokenizer")  # other text has other ids
    config.trainer.drop_last = False  # other data may be smaller than a batch
    job = resolve(config, saved=config)
    job.checkpoint = weights.source
    check_same_info(folder.read_json("data.json")["info"], job.data.info)
    return job


def sets_of(job: Job, split: str) -> dict[str, Any]:
    """The sets that `--split` names: train, val or test, or one such as val/NAME."""
    from isotrain.data.base import named_sets

    roles = {role: named_sets(getattr(job.data, role)) for role in ("train", "val", "test")}
    choices = {
        f"{role}/{name}": {name: part}
        for role, sets in roles.items()
        for name, part in sets.items()
        if name
    } | {role: sets for role, sets in roles.items() if sets}
    if found := choices.get(split) or choices.get(f"val/{split}"):
        return found
    if split in roles:
        what = "validation" if split == "val" else split
        raise UserError(f"This run has no {what} data. Give it some with data.{split}_path=...")
    raise UserError(f"There is no split '{split}'. {suggest(split, choices)}")


def trained_passes(job: Job, ranks: "Ranks", step: int) -> "Passes":
    """On every rank: the model with the weights of `job.checkpoint`."""
    from isotrain import build, checkpoint
    from isotrain.training.contract import hook
    from isotrain.training.passes import Passes
    from isotrain.training.seeds import reseed

    assert job.checkpoint is not None
    offered = job.offered | job.folder.read_json("data.json")["info"]
    sharded = build.sharded(job.config, offered, ranks)
    # Before the weights are loaded, since they already hold what this hook wrote to them.
    if step and (on_update := hook(sharded.model, "on_update")):
        reseed("on_update", job.config.seed, step, device=ranks.device)
        with sharded.in_hook():
            on_update(step)
    sharded.keep_edits()
    checkpoint.load_weights(job.checkpoint, sharded.state(), group=ranks.group)
    sharded.refresh()
    return Passes(sharded, ranks, job.config.precision, bool(job.config.trainer.phases))


def evaluate(arguments: list[str]) -> None:
    """Prints the metrics as one JSON row, like those of metrics.jsonl."""
    parser = command_parser("eval", takes_run=True)
    parser.add_argument("--split", choices=["val", "test"], default="val")
    args, config, weights = open_run(parser, arguments)
    job = job_for(config, weights)
    if args.split == "test":
        job.config.trainer.eval_samples = None
        for part in sets_of(job, "test").values():  # reads it once, before the ranks start
            if not (kept := len(_labelled(part))):
                raise UserError("No test sample has a label. `isotrain predict` needs none.")
            if kept < len(part):
                log.warning(f"Only the {kept:,} samples with a label are evaluated.")
    elif job.folder.read_json("data.json")["fingerprint"] != job.data.fingerprint:
        log.warning("This is not the data that the run was trained and evaluated on.")
    print(json.dumps(job.launch(functools.partial(_evaluate, step=weights.step, split=args.split))))


def _labelled(samples: Any) -> Any:
    from torch.utils.data import Subset

    from isotrain.data.splits import loaded

    if not (unlabelled := set(getattr(loaded(samples), "unlabelled", ()))):
        return samples
    return Subset(samples, [index for index in range(len(samples)) if index not in unlabelled])


def _evaluate(job: Job, ranks: "Ranks", step: int, split: str) -> dict[str, Any]:
    from isotrain import build
    from isotrain.data.base import map_sets
    from isotrain.training import evaluation

    passes, data = trained_passes(job, ranks, step), job.data
    samples = map_sets(_labelled, getattr(data, split))
    sets = build.validation_sets(job.config, replace(data, val=samples), ranks)
    if not (metrics := evaluation.evaluate(passes, job.config, step, sets, split=split).metrics):
        raise UserError("This run has no validation data. Give it some with data.val_path=...")
    return {"step": step} | {name: x if math.isfinite(x) else None for name, x in metrics.items()}


def export(arguments: list[str]) -> None:
    parser = command_parser("export", takes_run=True)
    parser.add_argument("--output", "-o", type=Path, help="the safetensors file to write")
    args, config, weights = open_run(parser, arguments)

    from isotrain import checkpoint
    from isotrain.data import load_tokenizer
    from isotrain.runs.weights import FINAL, holds_final_weights, plain_model
    from isotrain.training.contract import hook

    run = RunFolder(args.run_dir)
    # Only the newest weights take the name of the final ones, and never their place.
    taken = not weights.final and holds_final_weights(run.path / FINAL)
    suffix = "" if args.checkpoint == "last" and not taken else f"-{weights.step}"
    file = args.output.expanduser() if args.output else run.path / f"model{suffix}.safetensors"
    own = file.resolve() == (run.path / FINAL).resolve()
    if holds_final_weights(file.resolve()) and not (own and weights.final):
        raise UserError(f"{file} holds a run's final weights. Name another file with -o.")
    if args.output and not own:
        check_output(file)
    if own and weights.source.is_file():
        log.info(f"{file} has the final weights already.")
    else:
        checkpoint.export(weights.source, file, interim=own and not weights.final)
        log.info(f"Wrote {file}")

    if not _may_export(config, run):
        return
    if export_folder := hook(plain_model(config, run, weights), "export"):
        folder = file.with_suffix("") if args.output else run.path / f"export{suffix}"
        if args.output and folder.exists():
            raise UserError(f"{folder} exists, so the model's own folder was not written there.")
        saved = run.path / "tokenizer"
        log.info(f"Writing the model's own format to {folder}")
        export_folder(folder, load_tokenizer(saved) if saved.exists() else None)
        log.info(f"Wrote {folder}")


def check_output(file: Path) -> None:
    """A run's own files are refused. Before any other is replaced, a terminal is asked."""
    real = file.resolve()
    marks = (["config.yaml", "summary.json"], ["sweep.json"])
    in_run = any(
        all((up / name).exists() for name in names) for up in real.parents for names in marks
    )
    in_checkpoint = any(real.parent.glob("rank-?????*.safetensors"))
    in_checkpoint |= in_run and real.parent.parent.name == "checkpoints"
    if in_checkpoint or (in_run and real.exists() and real.suffix != ".safetensors"):
        raise UserError(f"{file} is in a checkpoint, or is a run's own. Name another with -o.")
    asks = real.exists() and sys.stdin.isatty()
    if asks and input(f"Replace {file}? [y/N] ").strip().lower() not in ("y", "yes"):
        raise UserError(f"{file} was left as it is.")


def _may_export(config: Config, run: RunFolder) -> bool:
    """Without an `export` method, the model need never be whole in memory."""
    from isotrain import build
    from isotrain.runs.weights import offered
    from isotrain.training.initialise import CannotStartEmpty

    try:
        return hasattr(build.model_outline(config, offered(config, run)), "export")
    except CannotStartEmpty:
        return True


def sample(arguments: list[str]) -> None:
    parser = command_parser("sample", takes_run=True)
    parser.add_argument(
        "--prompt", default="\n", help="the text to continue, or to answer in a chat"
    )
    parser.add_argument("--system", help="for a chat: the system's message")
    parser.add_argument("--raw", action="store_true", help="apply no chat template")
    parser.add_argument("--tokens", type=int, default=200, help="how many to generate")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest")
    parser.add_argument("--top-k", type=int, default=50, help="draw among this many tokens")
    args, config, weights = open_run(parser, arguments)
    if not (args.prompt and args.tokens >= 1 and args.temperature >= 0 and args.top_k >= 1):
        raise UserError("Give a --prompt, --tokens and --top-k from 1, and --temperature from 0.")

    from isotrain.data import load_tokenizer
    from isotrain.launch.hardware import choose_hardware
    from isotrain.runs.weights import plain_model
    from isotrain.training.contract import hook
    from isotrain.training.generation import generate

    folder = RunFolder(args.run_dir)
    model = plain_model(config, folder, weights)
    if not (logits := hook(model, "logits")) or not (folder.path / "tokenizer").exists():
        raise UserError("Sampling needs a tokenizer, and a model with a `logits(tokens)` method.")
    config.num_processes = 1
    device, _ = choose_hardware(config)
    model.to(device)
    tokenizer = load_tokenizer(folder.path / "tokenizer")
    window = folder.read_json("data.json")["info"].get("seq_len", 0)
    settings = {"temperature": args.temperature, "top_k": args.top_k, "seed": config.seed}
    if _is_chat(config.data) and not args.raw:
        settings["chat"] = tokenizer.chat_prompt(args.prompt, args.system)
    elif args.system:
        raise UserError("--system needs a run on conversations, and no --raw.")
    print(generate(logits, tokenizer, args.prompt, args.tokens, window, device, **settings))


def _is_chat(node: dict[str, Any]) -> bool:
    target = str(node.get("_target_"))
    if target.endswith(".data.mix.mix"):
        return any(map(_is_chat, node["sources"].values()))
    return target.endswith(".data.chat.chat") or node.get("task") == "chat"
