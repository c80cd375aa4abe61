"""`isotrain sample`: generate text from a run."""

import json
from typing import Any

from isotrain.commands import command_parser
from isotrain.commands.stored import open_run
from isotrain.config import Config, targets
from isotrain.data import load_tokenizer
from isotrain.data.node import sources_of
from isotrain.data.templates import as_tools
from isotrain.data.tokenizers import model_context
from isotrain.errors import UserError
from isotrain.launch.hardware import choose_hardware
from isotrain.runs import code
from isotrain.runs.folder import RunFolder
from isotrain.runs.weights import plain_model
from isotrain.training.contract import hook
from isotrain.training.generation import generate


def main(arguments: list[str]) -> None:
    parser = command_parser("sample", takes_run=True)
    parser.add_argument(
        "--prompt", default="\n", help="the text to continue, or to answer in a chat"
    )
    parser.add_argument("--system", help="for a chat: the system's message")
    parser.add_argument("--tools", type=json.loads, help="for a chat: a JSON list of functions")
    parser.add_argument("--raw", action="store_true", help="apply no chat template")
    parser.add_argument("--tokens", type=int, default=200, help="how many to generate")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest")
    parser.add_argument("--top-k", type=int, default=50, help="draw among this many tokens")
    args, config, weights = open_run(parser, arguments)
    if not (args.prompt and args.tokens >= 1 and args.temperature >= 0 and args.top_k >= 1):
        raise UserError("Give a --prompt, --tokens and --top-k from 1, and --temperature from 0.")

    if args.tools and not (type(args.tools) is list and all(type(t) is dict for t in args.tools)):
        raise UserError("--tools must be a JSON list of objects, as in a record's `tools`.")
    folder = RunFolder(args.run_dir)
    code.warn_of_edits(folder)
    model = plain_model(config, folder, weights)
    if not (logits := hook(model, "logits")) or not (folder.path / "tokenizer").exists():
        raise UserError("Sampling needs a tokenizer, and a model with a `logits(tokens)` method.")
    config.num_processes = 1
    device, _ = choose_hardware(config)
    model.to(device)
    tokenizer = load_tokenizer(folder.path / "tokenizer")
    window = _window(config, folder.read_json("data.json")["info"])
    settings = {"temperature": args.temperature, "top_k": args.top_k, "seed": config.seed}
    if (tokenizer.for_chats or _is_chat(config.data)) and not args.raw:
        turns = [("system", args.system)] * bool(args.system) + [("user", args.prompt)]
        messages = [{"role": role, "content": content} for role, content in turns]
        options = {"tools": as_tools(args.tools)} if args.tools else {}
        settings["chat"] = tokenizer.encode(tokenizer.chat.prompt(messages, options))
    elif args.system or args.tools:
        raise UserError("--system and --tools need a run on conversations, and no --raw.")
    print(generate(logits, tokenizer, args.prompt, args.tokens, window, device, **settings))


def _window(config: Config, info: dict[str, Any]) -> int:
    """How many tokens the model is shown at once; 0 for all."""
    length = info.get("seq_len", 0)
    if config.data.get("seq_len", 0) is not None:
        return length
    # The length is then only that of the longest record, which limits a model built for it.
    is_sized = "seq_len" in targets.parameters(targets.locate(config.model, "model"))
    return model_context(config.model) or (length if is_sized else 0)


def _is_chat(node: dict[str, Any]) -> bool:
    """Runs of every release have their node, and only newer ones a tokenizer that says so."""
    if sources := sources_of(node):
        return any(map(_is_chat, sources.values()))
    target = node.get("_target_")
    from_hub = target == "isotrain.data.hf.hf" and node.get("task") == "chat"
    return from_hub or target == "isotrain.data.chat.chat"
