"""Give this project another name: the package, the command, the configs and the docs."""

import importlib.util
import keyword
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def rename(new: str) -> None:
    (package,) = (path.parent for path in ROOT.glob("src/*/__init__.py"))
    old = package.name
    if not re.fullmatch(r"[a-z][a-z0-9_]*", new) or keyword.iskeyword(new):
        sys.exit(f"Write NAME in lower-case letters, digits and _, like my_project, not '{new}'.")
    if new == old or importlib.util.find_spec(new) or (ROOT / f"{new}.py").exists():
        sys.exit(f"'{new}' is already the name of a Python module. Choose another NAME.")

    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    found = subprocess.run(listing, cwd=ROOT, capture_output=True, text=True)
    if found.returncode:
        sys.exit("Renaming finds the project's files through git. Run `git init` first.")
    for file in (ROOT / name for name in found.stdout.split("\0")):
        # The licence keeps its credit, and a NUL marks a file that is not text.
        if file.is_file() and file.name != "LICENSE" and b"\0" not in (text := file.read_bytes()):
            for before, after in ((old, new), (old.upper(), new.upper())):
                word = rb"(?<![A-Za-z0-9])%b(?![A-Za-z0-9])" % before.encode()
                text = re.sub(word, after.encode(), text)
            file.write_bytes(text)
    package.rename(package.with_name(new))
    print(f"Renamed {old} to {new}. Runs that were saved before still name {old} in config.yaml.")
    print("Commit this before you go on: git add -A && git commit")


if __name__ == "__main__":
    rename(sys.argv[1])
