"""Several runs at once, as `eval`, `compare` and sweeps take them. Imports no torch."""

from collections.abc import Sequence

from isotrain.runs.folder import RunFolder

REPLICATES = ("seed", "data.fold")  # keys whose values repeat one setting


def runs_in(paths: Sequence[str]) -> list[RunFolder]:
    """The runs that these folders are or, as a sweep or a multirun does, hold."""
    found = []
    for folder in map(RunFolder, paths):
        inside = sorted(folder.path.glob("*/summary.json"), key=lambda file: (len(str(file)), file))
        found += (
            [RunFolder(f.parent) for f in inside] if inside and not folder.summary else [folder]
        )
    return list({run.path.resolve(): run for run in found}.values())
