"""Use what a run has learnt: `isotrain eval`, `export` and `sample`."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain.commands import command_parser
from isotrain.commands.resolve import resolve
from isotrain.config import Config
from isotrain.config.saved import apply_overrides
from isotrain.errors import UserError
from isotrain.launch import console
from isotrain.launch.console import log
from isotrain.runs.folder import RunFolder
from isotrain.runs.job import Job

if TYPE_CHECKING:
    from isotrain.launch.ranks import Ranks


def _open(parser: argparse.ArgumentParser, arguments: list[str]) -> tuple[Any, Config, Path]:
    parser.add_argument("--checkpoint", default="last", help="last (default), best, or a step")
    args = parser.parse_intermixed_args(arguments)
    folder = RunFolder(args.run_dir)
    config = apply_overrides(folder.config(), args.overrides, args.config_dir)
    console.setup(speaks=True)

    from isotrain.checkpoint import select_checkpoint

    which = int(args.checkpoint) if args.checkpoint.isdecimal() else args.checkpoint
    return args, config, select_checkpoint(folder.path, which)


def evaluate(arguments: list[str]) -> None:
    """Prints the metrics as one JSON row, like those of metrics.jsonl."""
    args, config, checkpoint = _open(command_parser("eval", takes_run=True), arguments)
    folder = RunFolder(args.run_dir)
    if config.data.get("tokenizer") == "characters" and (folder.path / "tokenizer").exists():
        config.data["tokenizer"] = str(folder.path / "tokenizer")  # other text has other ids
    job = resolve(config, saved=config)
    job.checkpoint = checkpoint
    if job.data.val is None:
        raise UserError("This run has no validation data. Give it some with data.val_path=...")
    trained_on = folder.read_json("data.json")
    for name, value in trained_on["info"].items():
        if name != "seq_len" and (now := job.data.info.get(name)) != value:
            raise UserError(f"The run has {name}={value!r:.80}, but this data has {now!r:.80}.")
    if trained_on["fingerprint"] != job.data.fingerprint:
        log.warning("This is not the data that the run was trained and evaluated on.")
    print(json.dumps(job.launch(_evaluate)))


def _evaluate(job: Job, ranks: "Ranks") -> dict[str, float]:
    from isotrain import build, checkpoint
    from isotrain.training.passes import Passes
    from isotrain.training.update import begin_update

    assert job.checkpoint is not None
    sharded = build.sharded(job.config, job.folder.read_json("data.json")["info"], ranks)
    checkpoint.load_weights(job.checkpoint, sharded.state(), group=ranks.group)
    sharded.refresh()
    step = checkpoint.read_meta(job.checkpoint)["step"]
    begin_update(sharded.model, job.config.seed, step, ranks.device)
    passes = Passes(sharded, ranks, job.config.precision)
    return {"step": step, **passes.evaluate(build.validation_batches(job.config, job.data, ranks))}


def export(arguments: list[str]) -> None:
    parser = command_parser("export", takes_run=True)
    parser.add_argument("--output", "-o", type=Path, help="the safetensors file to write")
    args, config, source = _open(parser, arguments)

    from isotrain import checkpoint
    from isotrain.config import targets
    from isotrain.data import load_tokenizer

    run_dir = RunFolder(args.run_dir).path
    # Only the newest weights take the name of the run's final ones.
    suffix = "" if args.checkpoint == "last" else f"-{checkpoint.read_meta(source)['step']}"
    file = args.output.expanduser() if args.output else run_dir / f"model{suffix}.safetensors"
    checkpoint.export(source, file)
    log.info(f"Wrote {file}")
    if hasattr(targets.locate(config.model, "model"), "export"):
        folder = file.with_suffix("") if args.output else run_dir / f"export{suffix}"
        if args.output and folder.exists():
            raise UserError(f"{folder} exists, so the model's own folder was not written there.")
        saved = run_dir / "tokenizer"
        tokenizer = load_tokenizer(saved) if saved.exists() else None
        _whole_model(config, run_dir, file).export(folder, tokenizer)
        log.info(f"Wrote {folder}")


def sample(arguments: list[str]) -> None:
    parser = command_parser("sample", takes_run=True)
    parser.add_argument("--prompt", default="\n", help="the text to continue")
    parser.add_argument("--tokens", type=int, default=200, help="how many to generate")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest")
    parser.add_argument("--top-k", type=int, default=50, help="draw among this many tokens")
    args, config, source = _open(parser, arguments)
    if not (args.prompt and args.tokens >= 1 and args.temperature >= 0 and args.top_k >= 1):
        raise UserError("Give a --prompt, --tokens and --top-k from 1, and --temperature from 0.")

    import torch

    from isotrain import checkpoint
    from isotrain.data import load_tokenizer
    from isotrain.launch.hardware import choose_hardware

    folder = RunFolder(args.run_dir)
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint.export(source, file := Path(scratch, "model.safetensors"))
        model = _whole_model(config, folder.path, file)
    if not hasattr(model, "logits") or not (folder.path / "tokenizer").exists():
        raise UserError("Sampling needs a tokenizer, and a model with a `logits(tokens)` method.")
    config.num_processes = 1
    device, _ = choose_hardware(config)
    model.to(device)
    tokenizer = load_tokenizer(folder.path / "tokenizer")
    info = folder.read_json("data.json")["info"]
    tokens = [*tokenizer.prefix, *tokenizer.encode(args.prompt)]
    generator = torch.Generator().manual_seed(config.seed)
    with torch.no_grad():
        for _ in range(args.tokens):
            window = torch.tensor([tokens[-info.get("seq_len", 0) :]], device=device)
            logits = model.logits(window)[0, -1, : tokenizer.vocab_size].float().cpu()
            best = logits.topk(min(args.top_k if args.temperature else 1, len(logits)))
            odds = (best.values / (args.temperature or 1)).softmax(0)
            tokens.append(int(best.indices[torch.multinomial(odds, 1, generator=generator)]))
            if tokens[-1] == tokenizer.end_id:
                tokens.pop()
                break
    print(tokenizer.decode(tokens[len(tokenizer.prefix) :]))


def _whole_model(config: Config, run_dir: Path, weights: Path) -> Any:
    from safetensors.torch import load_file

    from isotrain import build

    model = build.model(config, RunFolder(run_dir).read_json("data.json")["info"])
    model.load_state_dict(load_file(weights))
    return model.eval()
