"""Grids and searches whose trials are ordinary runs, and which go on after any interruption."""

from isotrain.commands import command_parser
from isotrain.errors import plain_errors


@plain_errors()
def main(arguments: list[str]) -> None:
    args = command_parser("sweep").parse_intermixed_args(arguments)

    from isotrain.commands.sweeping.runner import run

    run(args.overrides, args.config_dir)
