"""`isotrain predict`: each sample's outputs, in order and once, whatever the layout."""

import functools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from isotrain import build
from isotrain.commands import command_parser
from isotrain.commands.output import add_force, check_output
from isotrain.commands.stored import job_for, open_run, sets_of, trained_passes
from isotrain.data.node import sources_of
from isotrain.data.splits import loaded
from isotrain.data.stream import Stream
from isotrain.errors import UserError
from isotrain.files import replacing
from isotrain.launch.console import log
from isotrain.launch.ranks import Ranks
from isotrain.runs.folder import RunFolder
from isotrain.runs.job import Job
from isotrain.tracking.media import csv_text
from isotrain.training.batches import MicroBatch
from isotrain.training.contract import hook
from isotrain.training.evaluation import with_gradients_if_needed
from isotrain.training.passes import Passes
from isotrain.training.rows import Rows, join, rows_of
from isotrain.training.seeds import reseed
from isotrain.training.sums import count, means

SUFFIXES = (".jsonl", ".csv", ".safetensors")


def main(arguments: list[str]) -> None:
    parser = command_parser("predict", takes_run=True)
    parser.description = f"{parser.description}. For new data, set data.test_path=FILE."
    parser.add_argument("--split", help="train, val, test or val/NAME (default: test, or else val)")
    parser.add_argument("--output", "-o", type=Path, required=True, help=", ".join(SUFFIXES))
    add_force(parser)
    args, config, weights = open_run(parser, arguments)
    if (file := args.output.expanduser().absolute()).suffix.lower() not in SUFFIXES:
        raise UserError(f"-o {args.output}: the name must end in one of {', '.join(SUFFIXES)}.")
    check_output(file, args.force, [config, RunFolder(args.run_dir).config()])

    for node in (config.data, *sources_of(config.data).values()):
        node.update({"pack": False} if node.get("pack") else {})  # one row for each sample
    job = job_for(config, weights, args.split)
    split = args.split or ("val" if job.data.test is None else "test")
    (_, samples), *others = (sets := sets_of(job, split)).items()
    if others:
        raise UserError(f"Choose a set with --split: {', '.join(f'{split}/{n}' for n in sets)}.")
    if isinstance(samples, Stream):
        raise UserError("A training stream may have no end. Predict on val or test.")
    count = len(samples)
    job.launch(functools.partial(_predict, step=weights.step, split=split, file=file))
    log.info(f"Wrote {count:,} samples of {split}, by update {weights.step}, to {file}")


def _predict(job: Job, ranks: Ranks, step: int, split: str, file: Path) -> None:
    passes = trained_passes(job, ranks, step)
    passes.model.eval()
    with torch.no_grad():
        (samples,) = sets_of(job, split).values()
        parts = _outputs(job, passes, samples)
        if ranks.rank == 0:
            describe = getattr(loaded(samples), "describe", None)
            classes = job.folder.read_json("data.json")["info"].get("classes")
            return _write(file, parts, classes, describe)
        for _ in parts:
            pass


def _outputs(job: Job, passes: Passes, samples: Any) -> Iterator[Rows]:
    """Those of each micro-batch, in order, on every rank."""

    def shares(micro_batch_size: int) -> Iterator[list[MicroBatch]]:
        trainer = replace(job.config.trainer, micro_batch_size=micro_batch_size)
        config, data = replace(job.config, trainer=trainer), replace(job.data, val=samples)
        return build.validation_batches(config, data, passes.ranks)

    size = job.config.trainer.micro_batch_size
    # A model with only sums, such as a language model, gets one sample at a time.
    has_rows = any(passes.ranks.gather(bool(_rows(passes, next(shares(size))[0], False))))
    for (micro,) in shares(size if has_rows else 1):
        rows = {"index": torch.tensor(micro.indices)} | _rows(passes, micro, not has_rows)
        if odd := [name for name, out in rows.items() if len(out) != len(micro.indices)]:
            raise UserError(f"The output '{odd[0]}' does not have one row for each sample.")
        yield from passes.in_order([rows] if micro.samples else [])


def _rows(passes: Passes, micro: MicroBatch, of_sums: bool) -> Rows:
    micro, device = passes.prepare(micro), passes.ranks.device
    if predict_step := hook(passes.model, "predict_step"):
        reseed(micro.seed, device=device)
        with passes.sharded.in_hook(), passes.autocast:
            found = with_gradients_if_needed(lambda: predict_step(micro.on(device)))
        return rows_of({"output": found} if torch.is_tensor(found) else found)
    try:
        outputs = with_gradients_if_needed(lambda: passes.forward(passes.model, micro))
    except (IndexError, KeyError, RuntimeError) as error:
        error.add_note("If `forward` needs labels, give the model a predict_step(batch).")
        raise
    if not of_sums:
        return rows_of(outputs)
    counts = {name: float(n) for name, n in count(passes.model, micro._replace(samples=1)).items()}
    sums = {name: float(out.detach()) for name, out in outputs.items()}
    found = means(sums, counts, passes.has_phases)
    found |= {f"{name}_count": counts[name] for name in outputs if name in counts}
    return {name: torch.tensor([x], dtype=torch.float64) for name, x in found.items()}


def _write(file: Path, parts: Iterable[Rows], classes: list[str] | None, describe: Any) -> None:
    kind = file.suffix.lower()
    with replacing(file) as unfinished:
        if kind == ".safetensors":
            joined = join(list(parts))
            if lists := [name for name, rows in joined.items() if isinstance(rows, list)]:
                raise UserError(f"The output '{lists[0]}' is no tensor. Write .jsonl or .csv.")
            save_file(joined, unfinished)
        else:
            records = (record for part in parts for record in _records(part, classes))
            if callable(describe):
                records = ({"index": r["index"], **describe(r["index"]), **r} for r in records)
            as_json = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
            with unfinished.open("w", encoding="utf-8", newline="") as text:
                text.writelines(_csv(records, classes) if kind == ".csv" else as_json)


def _records(rows: Rows, classes: list[str] | None) -> Iterator[dict[str, Any]]:
    for values in zip(*(_plain(column) for column in rows.values()), strict=True):
        record = dict(zip(rows, values, strict=True))
        if classes and type(record.get("prediction")) is int:
            record["prediction"] = classes[record["prediction"]]
        yield record


def _plain(value: Any) -> Any:
    """As JSON can hold it: without tensors or NaN."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | None) else str(value)


def _csv(records: Iterable[dict[str, Any]], classes: list[str] | None) -> Iterator[str]:
    """`probabilities` get a column for each class. Any other list is one cell of JSON."""
    header = None
    for record in records:
        if classes and len(record.get("probabilities") or ()) == len(classes):
            pairs = zip(classes, record.pop("probabilities"), strict=True)
            record |= {f"probability/{name}": value for name, value in pairs}
        if header is None:
            yield csv_text([header := list(record)])
        if extra := record.keys() - set(header):
            raise UserError(f"Only some samples have the output '{min(extra)}'. Write .jsonl.")
        cells = (record.get(name) for name in header)
        yield csv_text([[json.dumps(x) if isinstance(x, list | dict) else x for x in cells]])
