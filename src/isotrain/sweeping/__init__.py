"""Grids and searches whose trials are ordinary runs, and which go on after any interruption."""

from isotrain import cli
from isotrain.errors import plain_errors


@plain_errors()
def main(arguments: list[str]) -> None:
    args = cli.parser("sweep").parse_intermixed_args(arguments)

    from isotrain.sweeping.runner import run

    run(args.overrides, args.config_dir)
