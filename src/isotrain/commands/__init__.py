"""The commands. Each imports what it needs when it runs, so `--help` is quick."""

import argparse
from typing import Any

# name: (module, function, help).
COMMANDS = {
    "new": ("new", "main", "write a project of your own: a model, a data set and a loop"),
    "train": ("hydra_app", "main", "train, as `python train.py` does"),
    "resume": ("train", "resume", "go on with a run, on any layout"),
    "branch": ("branch", "main", "start a new run from a checkpoint, with changes"),
    "replay": ("replay", "main", "run a stretch of a run again, and compare the numbers"),
    "verify": ("verify", "main", "check that the layout does not change your experiment"),
    "prepare": ("prepare", "main", "fill the data's cache, and show what the model will see"),
    "plan": ("planning", "main", "show which layouts fit in memory"),
    "sweep": ("sweeping", "main", "run a grid or a search, as `python sweep.py` does"),
    "compare": ("compare", "main", "tables, verdicts and curves of runs or sweeps"),
    "eval": ("evaluate", "main", "evaluate runs or a sweep, and keep the results"),
    "predict": ("predict", "main", "write a run's outputs for each sample"),
    "export": ("export", "main", "write a run's weights for other programs"),
    "sample": ("sample", "main", "generate text from a run"),
}


class _Parser(argparse.ArgumentParser):
    def parse_intermixed_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Also tells the check of stored configs what the user vouches for."""
        parsed = super().parse_intermixed_args(args, namespace)

        from isotrain.runs import trust

        typed = [*parsed.overrides, str(getattr(parsed, "run_dir", ""))]  # which may be a mirror
        trust.consent.set(trust.Consent(parsed.trust, parsed.config_dir, typed))
        return parsed


def command_parser(command: str, takes_run: bool = False) -> argparse.ArgumentParser:
    """The arguments that commands share. Parse with `parse_intermixed_args`."""
    parser = _Parser(f"isotrain {command}", description=COMMANDS[command][2])
    if takes_run:
        parser.add_argument("run_dir", help="the run's folder")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--config-dir", "-cd", help="more options, ahead of the project's conf/")
    parser.add_argument(
        "--trust", action="store_true", help="let a run from elsewhere call any code that it names"
    )
    return parser
