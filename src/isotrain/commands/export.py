"""`isotrain export`: a run's weights as one file, and its model in a format of its own."""

import argparse
import functools
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain.commands import command_parser
from isotrain.commands.output import add_force, check_output
from isotrain.commands.stored import open_run
from isotrain.config import Config
from isotrain.errors import UserError
from isotrain.launch.console import log
from isotrain.runs import code
from isotrain.runs.folder import RunFolder

if TYPE_CHECKING:
    from isotrain.runs.weights import Weights

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def main(arguments: list[str]) -> None:
    parser = command_parser("export", takes_run=True)
    parser.add_argument(
        "--output", "-o", type=Path, help="a .safetensors file, or a folder for the model's format"
    )
    parser.add_argument("--dtype", choices=DTYPES, help="default: the one that the model came in")
    add_force(parser)
    args, config, weights = open_run(parser, arguments)

    import torch

    from isotrain import build, checkpoint
    from isotrain.data import load_tokenizer
    from isotrain.runs.weights import FINAL, plain_model

    run, dtype = RunFolder(args.run_dir), args.dtype and getattr(torch, DTYPES[args.dtype])
    code.warn_of_edits(run)
    has_format = _may_have_format(config, run)
    file, folder = _destinations(args, [config, run.config()], weights, has_format)
    if file == run.path / FINAL and weights.source.is_file():
        log.info(f"{file} has the final weights already.")
    elif file == run.path / FINAL:
        checkpoint.export(weights.source, file, interim=not weights.final)
        log.info(f"Wrote {file}")
    elif file:
        checkpoint.export(weights.source, file, dtype=dtype)
        log.info(f"Wrote {file}")
    if not has_format:
        return

    model = plain_model(config, run, weights)
    build.groups(config, model)  # the run's rules decide what was trained
    if write := _writer(model):
        saved = run.path / "tokenizer"
        tokenizer = load_tokenizer(saved) if saved.exists() else None
        log.info(f"Writing the model's own format to {folder}")
        if "dtype" in inspect.signature(write).parameters:
            write(folder, tokenizer, dtype=dtype)
        else:
            model.to(dtype)
            write(folder, tokenizer)
        log.info(f"Wrote {folder}")
    elif not file:
        raise UserError("This model has no format of its own. Name a .safetensors file with -o.")


def _destinations(
    args: argparse.Namespace, configs: list[Config], weights: "Weights", has_format: bool
) -> tuple[Path | None, Path]:
    """The file of weights, if one is wanted, and the folder. All refusals precede any writing."""
    from isotrain.runs.weights import FINAL, holds_final_weights

    run = RunFolder(args.run_dir).path
    named = args.output and args.output.expanduser()
    is_final = weights.final and not args.dtype
    if not named or (is_final and named.resolve() == (run / FINAL).resolve()):
        # Only the newest weights take the name of the final ones, and never their place.
        is_newest = args.checkpoint in (None, "last")
        may_take = is_newest and (weights.final or not holds_final_weights(run / FINAL))
        step = "" if may_take else f"-{weights.step}"
        file = run / f"model{step}{f'-{args.dtype}' if args.dtype else ''}.safetensors"
        return None if args.dtype and has_format else file, run / f"export{step}"

    is_file = named.suffix == ".safetensors"
    if not is_file and (not has_format or re.fullmatch(r"\.[A-Za-z]\w*", named.suffix)):
        choices = "a .safetensors file" + ", or a folder" * has_format
        raise UserError(f"-o {named}: export writes safetensors. Name {choices}.")
    if is_file and holds_final_weights(named.resolve()):
        raise UserError(f"{named} holds a run's final weights. Name another file with -o.")
    folder = named.with_suffix("") if is_file else named
    if is_file and folder.resolve() == run.resolve():  # -o RUN.safetensors
        folder = run / "export"
    if has_format and folder.is_file():
        raise UserError(f"{folder} is a file, and the model's folder needs that name.")
    inside = sorted(path for path in folder.rglob("*") if path.is_file()) if has_format else []
    for path in [folder / "config.json", *inside] if has_format else ():
        check_output(path, True, configs)
    for path in [named] * is_file + inside[:1]:
        check_output(path, args.force, configs)
    return named if is_file else None, folder


def _may_have_format(config: Config, run: RunFolder) -> bool:
    """If not, the model need never be whole in memory."""
    from isotrain import build
    from isotrain.runs.weights import injected_kwargs

    info = injected_kwargs(config, run)
    try:
        with warnings.catch_warnings(action="ignore"):  # about weights loaded into meta tensors
            model = build.model(config, info, empty=True)
        build.groups(config, model)
    except Exception:  # a real fault shows again when the model is built whole
        return True
    if not (found := _writer(model)) and len(names := dict(_trained_networks(model))) > 1:
        log.info(f"The model trains {' and '.join(names)}. To export one, give it `export`.")
    return found is not None


def _writer(model: Any) -> Callable[..., None] | None:
    """The model's `export`, or else that of the one network which it wraps and trains."""
    from isotrain.models import Supervised
    from isotrain.models.hf_export import export_network
    from isotrain.training.contract import hook

    if own := hook(model, "export"):
        return own
    if isinstance(model, Supervised):
        return functools.partial(_save_state_dict, model.network)
    networks = [network for _, network in _trained_networks(model)]
    if len(networks) != 1:
        return None
    return hook(networks[0], "export") or functools.partial(export_network, networks[0])


def _trained_networks(model: Any) -> Iterator[tuple[str, Any]]:
    """The outermost Hugging Face models in `model` that are not frozen."""
    from isotrain.models.hf_pretrained import Pretrained

    kinds = {"transformers": "PreTrainedModel", "peft": "PeftModel"}
    theirs = [getattr(sys.modules[home], kinds[home]) for home in kinds if home in sys.modules]
    inside: set[Any] = set()
    for name, module in model.named_modules():
        is_network = isinstance(module, (Pretrained, *theirs))
        if is_network and module not in inside:
            inside.update(module.modules())
            if any(parameter.requires_grad for parameter in module.parameters()):
                yield name, module


def _save_state_dict(network: Any, folder: Path, tokenizer: Any) -> None:
    from safetensors.torch import save

    from isotrain.files import replacing

    # Copies, because safetensors refuses tied tensors and `load_state_dict` wants every name.
    tensors = {name: value.clone().contiguous() for name, value in network.state_dict().items()}
    with replacing(folder / "network.safetensors") as draft:
        draft.write_bytes(save(tensors))
    log.info(f"{folder}/network.safetensors loads into a {type(network).__name__}.")
