"""Know before you run: `isotrain plan`, `sharding=auto` and `optimizer=auto`."""

import contextlib
import json
import sys

from isotrain.commands import command_parser
from isotrain.config.compose import compose
from isotrain.launch import console
from isotrain.runs.folder import rehearsal


def main(arguments: list[str]) -> None:
    parser = command_parser("plan")
    parser.add_argument("--json", action="store_true", help="print only JSON, with sizes in bytes")
    args = parser.parse_intermixed_args(arguments)
    # Every strategy is shown, so it does not matter that the default one lacks this precision.
    named = any(override.startswith("sharding=") for override in args.overrides)
    first = ["sharding=auto"] if "precision=bf16_weights" in args.overrides and not named else []
    config = compose([*first, *args.overrides], args.config_dir)
    console.setup(speaks=True)
    # Notes, and whatever a model prints, must not spoil the JSON.
    with contextlib.redirect_stdout(sys.stderr), rehearsal(config) as config:
        from isotrain.commands.planning import report

        facts = report.plan(config)
    if args.json:
        print(json.dumps(facts, indent=2))
    else:
        report.show(facts)
