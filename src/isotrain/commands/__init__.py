"""The commands. Each imports what it needs when it runs, so `--help` is quick."""

import argparse

# name: (module, function, help).
COMMANDS = {
    "train": ("hydra_app", "main", "train, as `python train.py` does"),
    "resume": ("train", "resume", "go on with a run, on any layout"),
    "branch": ("branch", "main", "start a new run from a checkpoint, with changes"),
    "verify": ("verify", "main", "check that the layout does not change your experiment"),
    "prepare": ("prepare", "main", "fill the data's cache, and show what the model will see"),
    "plan": ("planning", "main", "show which layouts fit in memory"),
    "sweep": ("sweeping", "main", "run a grid or a search, as `python sweep.py` does"),
    "compare": ("compare", "main", "show how runs differ in their keys, metrics and curves"),
    "eval": ("results", "evaluate", "evaluate a run's checkpoint"),
    "predict": ("predict", "main", "write a run's outputs for each sample"),
    "export": ("results", "export", "write a checkpoint's weights as one file"),
    "sample": ("results", "sample", "generate text from a run"),
}


def command_parser(command: str, takes_run: bool = False) -> argparse.ArgumentParser:
    """The arguments that commands share. Parse with `parse_intermixed_args`."""
    parser = argparse.ArgumentParser(f"isotrain {command}", description=COMMANDS[command][2])
    if takes_run:
        parser.epilog = (
            "This runs the `_target_`s in the run's config.yaml, which can be any code. "
            "Read that file first if the run is not your own."
        )
        parser.add_argument("run_dir", help="the run's folder")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--config-dir", "-cd", help="a folder with more config groups")
    return parser
