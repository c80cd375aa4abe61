"""The `isotrain` command. Each command imports what it needs, so `--help` is quick."""

import argparse
import importlib
import importlib.util
import os
import sys

from isotrain.errors import UserError, plain_errors, suggest

# name: (module, function, help). A fork that deletes a package loses its command and nothing else.
COMMANDS = {
    "train": ("cli", "train", "train, as `python train.py` does"),
    "resume": ("cli", "resume", "go on with a run, on any layout"),
    "verify": ("verify", "main", "check that the layout does not change your experiment"),
    "plan": ("planning", "main", "show which layouts fit in memory"),
    "sweep": ("sweeping", "main", "run a grid or a search, as `python sweep.py` does"),
    "eval": ("results", "evaluate", "evaluate a run's checkpoint"),
    "export": ("results", "export", "write a checkpoint's weights as one file"),
    "sample": ("results", "sample", "generate text from a run"),
}


def main() -> None:
    commands = {
        name: entry
        for name, entry in COMMANDS.items()
        if importlib.util.find_spec(f"isotrain.{entry[0]}")
    }
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    with plain_errors():
        if name in ("-h", "--help"):
            print("usage: isotrain COMMAND [arguments] [key=value ...]\n")
            print("\n".join(f"  {name:8}{entry[2]}" for name, entry in commands.items()))
        elif name in ("-sc", "--shell-completion"):
            os.environ["COMP_LINE"] = os.environ.get("COMP_LINE", "").replace(" train", "", 1)
            train(sys.argv[1:])
        elif name in commands:
            module, function, _ = commands[name]
            getattr(importlib.import_module(f"isotrain.{module}"), function)(sys.argv[2:])
        else:
            raise UserError(f"There is no command '{name}'. {suggest(name, commands)}")


def parser(command: str, takes_run: bool = False) -> argparse.ArgumentParser:
    """The arguments that commands share. Parse with `parse_intermixed_args`."""
    parser = argparse.ArgumentParser(f"isotrain {command}", description=COMMANDS[command][2])
    if takes_run:
        parser.add_argument("run_dir", help="the run's folder")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--config-dir", "-cd", help="a folder with more config groups")
    return parser


def train(arguments: list[str]) -> None:
    import hydra

    from isotrain import hydra_app
    from isotrain.compose import CONF

    sys.argv[1:] = arguments
    hydra_app.run(hydra.main(str(CONF), "train", version_base="1.3")(hydra_app.train))


def resume(arguments: list[str]) -> None:
    from isotrain import jobs
    from isotrain.compose import amend
    from isotrain.resume import reopen_layout
    from isotrain.run_folder import RunFolder

    args = parser("resume", takes_run=True).parse_intermixed_args(arguments)
    saved = RunFolder(args.run_dir).config()
    reopen_layout(saved, args.overrides)
    jobs.run(amend(saved, args.overrides, args.config_dir), args.overrides)
