"""Give the project's package your own name. The engine keeps its name, so upstream still merges."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "src"))  # this works before anything is installed

from isotrain.commands.new import name_problem, package_in, renamed  # noqa: E402
from isotrain.errors import UserError, plain_errors  # noqa: E402


@plain_errors()
def rename(new: str) -> None:
    package = package_in(ROOT)
    if new == package.name:
        raise UserError(f"The project is called {new} already.")
    if problem := name_problem(new):
        raise UserError(problem)
    modules = [path.stem for path in package.iterdir()]
    files = [
        *package.rglob("*.py"),
        *ROOT.glob("tests/project/**/*.py"),
        *ROOT.glob("conf/*/*.yaml"),
    ]
    for file in files:
        before = file.read_bytes().decode(errors="surrogateescape")
        if (after := renamed(before, package.name, new, modules)) != before:
            file.write_bytes(after.encode(errors="surrogateescape"))
    package.rename(package.with_name(new))
    print(f"Renamed src/{package.name} to src/{new}. Runs from before still name {package.name}.")
    print("Commit this before you go on: git add -A && git commit")


if __name__ == "__main__":
    rename(sys.argv[1] if sys.argv[1:] else "")
