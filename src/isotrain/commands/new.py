"""`isotrain new`: the checkout's project, in a folder of its own and without the engine."""

import argparse
import importlib.util
import json
import keyword
import re
import shlex
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from isotrain.commands import COMMANDS
from isotrain.errors import UserError
from isotrain.files import writing
from isotrain.paths import CHECKOUT, CONF, PACKAGE

_TEMPLATE = PACKAGE / "template"  # in a wheel, it holds the checkout's project too
_PLACES = {"gitignore": ".gitignore", "ci.yml": ".github/workflows/ci.yml"}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("isotrain new", description=COMMANDS["new"][2])
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--name", help="of its Python package; by default, after the folder")
    args = parser.parse_args(arguments)
    folder = args.folder.expanduser().resolve()
    if folder.exists() and (folder.is_file() or {f.name for f in folder.iterdir()} - {".git"}):
        raise UserError(f"{folder} is in use. Name a new or empty folder.")
    name = args.name or re.sub(r"\W+", "_", folder.name.lower()).strip("_")
    if problem := name_problem(name):
        if args.name:
            raise UserError(problem)
        name = "project"
    for place, text in _files(name).items():
        with writing(file := folder / place):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, encoding="utf-8")
    print(f"Wrote a project whose package is src/{name}. To train it:")
    print(f"  cd {shlex.quote(str(folder))} && make train")


def name_problem(name: str) -> str | None:
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", name) or keyword.iskeyword(name):
        return f"Write the name in lower-case letters, digits and _, like my_lab, not '{name}'."
    # Any folder on the path is found as a package with no origin, and hides nothing.
    found = importlib.util.find_spec(name)
    if name in ("train", "sweep", "tests") or (name != "project" and found and found.origin):
        return f"'{name}' is already the name of a Python module. Choose another."
    return None


def package_in(root: Path) -> Path:
    """src/project, or what a fork has renamed it to."""
    found = [f.parent for f in root.glob("src/*/__init__.py") if f.parent.name != "isotrain"]
    if len(found) != 1:
        raise UserError(f"{root / 'src'} should hold one package of yours, and has {len(found)}.")
    return found[0]


def renamed(text: str, old: str, new: str, modules: Iterable[str]) -> str:
    """Only where `old` means the package: `project` is also a key, an option and a word."""
    text = re.sub(rf"(\bfrom |^ *import |\bsrc/){old}\b", rf"\g<1>{new}", text, flags=re.M)
    return re.sub(rf"(?<![\w./]){old}(?=\.({'|'.join(modules)})\b)", new, text)


def _files(name: str) -> dict[str, str]:
    source = CHECKOUT or _TEMPLATE
    package = package_in(source)
    copies = {script: source / script for script in ("train.py", "sweep.py")}
    copies |= {f"src/{name}/{f.relative_to(package)}": f for f in package.rglob("*.py")}
    copies |= {f"tests/{f.name}": f for f in source.glob("tests/project/*.py")}
    copies |= {f"conf/{f.relative_to(CONF)}": f for f in CONF.glob("*/project.yaml")}
    modules = [path.stem for path in package.iterdir()]
    files = {
        place: renamed(file.read_text("utf-8"), package.name, name, modules)
        for place, file in copies.items()
    }
    engine = json.dumps(f"isotrain @ {_engine_url()}")
    for file in _TEMPLATE.glob("*.in"):
        text = file.read_text("utf-8").replace("@NAME@", name).replace("@ENGINE@", engine)
        files[_PLACES.get(file.stem, file.stem)] = text
    return files


def _engine_url() -> str:
    """Where this isotrain came from. It is not on PyPI, where its name could be anybody's."""
    if CHECKOUT:
        return CHECKOUT.as_uri()
    recorded = metadata.distribution("isotrain").read_text("direct_url.json")
    if recorded is None:
        raise UserError("pip did not record where isotrain is from. Install it by path or git URL.")
    origin = json.loads(recorded)
    # A password stays out of a file that will be committed. ssh needs its user's name.
    url = re.sub(r"^(https?://)[^/]*@", r"\1", origin["url"])
    if vcs := origin.get("vcs_info"):
        url = url.replace("file:///", "file://localhost/")  # older pips demand a host
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return url + (f"#subdirectory={part}" if (part := origin.get("subdirectory")) else "")
