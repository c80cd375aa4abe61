#!/usr/bin/env bash
# In a copy: rename the project, delete parts (all, if none is named), and run the quick tests.
set -euo pipefail
python=$PWD/.venv/bin/python
fork=$(mktemp -d)
trap 'rm -rf "$fork"' EXIT
git ls-files -z --cached --others --exclude-standard | tar --null --ignore-failed-read -cT - | tar -xC "$fork"
cd "$fork"
git init --quiet
export PYTHONPATH=$fork/src

"$python" - "$@" <<'PYTHON'
import sys
from pathlib import Path

from tests.test_template import PARTS, rename_and_delete

rename_and_delete(Path.cwd(), sys.argv[1:] or PARTS)
PYTHON
"$python" -m pytest -q --tb=short -n 2 --dist loadfile -m "not slow" --ignore tests/test_template.py
