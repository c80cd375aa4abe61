"""The `isotrain` command."""

import importlib
import os
import sys

from isotrain.commands import COMMANDS
from isotrain.errors import UserError, plain_errors, suggest
from isotrain.launch.hardware import configure_torch


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    with plain_errors():
        if name in ("-h", "--help"):
            print("usage: isotrain COMMAND [arguments] [key=value ...]\n")
            print("\n".join(f"  {name:8}{entry[2]}" for name, entry in COMMANDS.items()))
        elif name in ("-sc", "--shell-completion"):
            os.environ["COMP_LINE"] = os.environ.get("COMP_LINE", "").replace(" train", "", 1)
            _call("train", sys.argv[1:])
        elif name in COMMANDS:
            _call(name, sys.argv[2:])
        else:
            raise UserError(f"There is no command '{name}'. {suggest(name, COMMANDS)}")


def _call(name: str, arguments: list[str]) -> None:
    configure_torch()
    module, function, _ = COMMANDS[name]
    getattr(importlib.import_module(f"isotrain.commands.{module}"), function)(arguments)
