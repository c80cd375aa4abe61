"""Put the project into the wheel for `isotrain new`, under whatever name a fork gave it."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Template(BuildHookInterface):
    def initialize(self, version, build_data):
        if version == "editable":  # which reads them from the checkout
            return
        root = Path(self.root)
        files = [root / "train.py", root / "sweep.py", *root.glob("tests/project/*.py")]
        files += [f for f in root.glob("src/*/**/*.py") if root / "src/isotrain" not in f.parents]
        for file in files:
            build_data["force_include"][str(file)] = f"isotrain/template/{file.relative_to(root)}"
