"""`isotrain prepare`: fill the data's cache on all cores, and show what the model will see."""

import itertools
import reprlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from isotrain.commands import command_parser
from isotrain.config import Config
from isotrain.config.compose import compose
from isotrain.errors import UserError
from isotrain.launch import console
from isotrain.runs.folder import rehearsal

if TYPE_CHECKING:
    from isotrain.data import Data

SHOWN = 400  # characters of each stretch of a sample


def main(arguments: list[str]) -> None:
    parser = command_parser("prepare")
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--sample", type=int, default=0, help="which training sample to show")
    shown.add_argument("--update", type=int, help="show this update's samples; the first is 1")
    args = parser.parse_intermixed_args(arguments)
    console.setup(speaks=True)
    with rehearsal(compose(args.overrides, args.config_dir)) as config:
        import torch

        from isotrain import build
        from isotrain.data import preparing
        from isotrain.runs.length import describe_order, set_length

        torch.set_num_threads(1)  # the workers are forked
        with preparing():
            data = build.data(config)
            lines = _sizes(data)  # which reads the test split
        set_length(config.trainer, data)
        lines += describe_order(config.trainer, data)
        lines += [f"{name}: {_short(value)}" for name, value in data.info.items()]
        if args.update is not None:
            lines += _update(config, data, args.update)
        elif 0 <= args.sample < len(data.train):
            batch = data.collate([data.train[args.sample]])
            lines += ["", f"Training sample {args.sample}, as a batch:", *_describe(data, batch)]
        else:
            raise UserError(f"--sample must be from 0 to {len(data.train) - 1}.")
        print("\n".join(lines))


def _update(config: Config, data: "Data", number: int) -> list[str]:
    from isotrain import build
    from isotrain.launch.ranks import Ranks

    if not 1 <= number <= config.trainer.max_steps:
        raise UserError(f"--update must be from 1 to {config.trainer.max_steps}, the run's length.")
    trainer = config.trainer
    trainer.micro_batch_size, trainer.loader_workers, trainer.sort_by_length = 1, 0, False
    samples = next(build.batches(config, data, Ranks.alone(), range(number - 1, number)), [])
    lines = ["", f"Update {number} has {len(samples):,} samples."]
    for one in samples:
        lines += ["", f"Index {one.indices[0]} of the data:", *_describe(data, one.batch)]
    return lines


def _sizes(data: "Data") -> list[str]:
    from isotrain.data.base import named_sets
    from isotrain.data.packing import Packed
    from isotrain.data.stream import Stream

    def size(part: Any) -> str:
        unit = "rows" if isinstance(part, Packed) else "samples"
        return "a stream" if isinstance(part, Stream) else f"{len(part):,} {unit}"

    return [
        f"{role}/{name}".rstrip("/") + f": {size(part)}"
        for role in ("train", "val", "test")
        for name, part in named_sets(getattr(data, role)).items()
    ]


def _short(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value[:50])) + f" and {len(value) - 50:,} more" * (
            len(value) > 50
        )
    return reprlib.repr(value)


def _describe(data: "Data", batch: Any) -> list[str]:
    """A batch of one sample."""
    import torch

    parts = enumerate(batch) if isinstance(batch, list | tuple) else [("batch", batch)]
    named: Any = dict(batch.items() if isinstance(batch, Mapping) else parts)
    lines = [
        f"  {name}: " + (f"{x.dtype}, {list(x.shape)}" if torch.is_tensor(x) else reprlib.repr(x))
        for name, x in named.items()
    ]
    tokens, targets = named.get("tokens"), named.get("targets")
    if data.tokenizer and torch.is_tensor(tokens) and tokens.ndim > 1:
        if torch.is_tensor(targets) and targets.shape == tokens.shape:
            lines += ["What lies in [[double brackets]] is read, but has no loss:"]
            rows = (x.flatten(0, -2).tolist() for x in (tokens, targets))  # a preference has two
            lines += [_marked(data.tokenizer, *row) for row in zip(*rows, strict=True)]
        else:
            lines += [data.tokenizer.decode(tokens.flatten().tolist())[:SHOWN]]
    if data.info.get("classes") and torch.is_tensor(targets) and targets.numel() == 1:
        lines += [f"Its class is {data.info['classes'][int(targets)]}."]
    return lines


def _marked(tokenizer: Any, tokens: list[int], targets: list[int]) -> str:
    """A target is the token after its input. Where it is masked, the next input shows it."""
    pairs = [(tokens[0], False)]
    for target, following in zip(targets, [*tokens[1:], None], strict=True):
        if target >= 0 or following is not None:
            pairs.append((target if target >= 0 else following, target >= 0))  # type: ignore[arg-type]
    stretches = []
    for counts, stretch in itertools.groupby(pairs, key=lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in stretch])
        text = text if len(text) <= SHOWN else f"{text[: SHOWN // 2]} ... {text[-SHOWN // 2 :]}"
        stretches.append(text if counts else f"[[{text}]]")
    return "".join(stretches)
