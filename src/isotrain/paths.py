"""The project that a command runs in: where its options and its code are. Imports no torch."""

import os
import sys
from pathlib import Path

from isotrain.errors import UserError

PACKAGE = Path(__file__).resolve().parent
# A wheel carries conf/ inside the package. In a checkout it lies beside src/.
CHECKOUT = None if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1]
CONF = (CHECKOUT or PACKAGE) / "conf"


def project_root() -> Path | None:
    """The folder with a conf/ that holds the running script, or else the working directory.

    A folder above the working directory counts if it has a pyproject.toml or a train.py.
    """
    script, here = Path(sys.argv[0] if sys.argv else ""), Path.cwd()
    above = [
        folder
        for folder in here.parents
        if os.path.isfile(folder / "pyproject.toml") or os.path.isfile(folder / "train.py")
    ]
    beside = [script.resolve().parent] if script.suffix == ".py" else []
    for folder in [*beside, here, *above]:
        if folder != CONF.parent and os.path.isdir(folder / "conf") and not is_stored(folder):
            return folder
    return None


def is_stored(folder: Path) -> bool:
    """Whether this is, or lies in, a run or a sweep. What those hold may be anybody's."""
    return any(
        all(os.path.exists(place / name) for name in marks)
        for place in (folder, *folder.parents)
        for marks in (["sweep.json"], ["config.yaml", "summary.json"])
    )


def conf_folders(config_dir: str | os.PathLike | None = None) -> list[Path]:
    """Where options are looked for. Of two files with one name, the first wins."""
    if config_dir is not None and not os.path.isdir(config_dir):
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    given = [] if config_dir is None else [Path(config_dir).resolve()]
    own = [folder / "conf"] if (folder := project_root()) else []
    return list(dict.fromkeys([*given, *own, CONF]))


def extend_sys_path() -> None:
    """Let a `_target_` name the project's code, whether or not the project is installed."""
    folder = project_root()
    # Ahead of what is installed, which may be another copy of this project.
    if folder and (folder / "src").is_dir() and str(folder / "src") not in sys.path:
        first = next((i for i, entry in enumerate(sys.path) if entry.endswith("-packages")), 0)
        sys.path.insert(first, str(folder / "src"))
    others = dict.fromkeys(str(place) for place in (Path.cwd(), folder, CHECKOUT) if place)
    sys.path += [place for place in others if place not in sys.path]
