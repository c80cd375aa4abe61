#!/usr/bin/env bash
# Install the wheel, and then the last commit by its git URL. With each, start a project and train.
set -euo pipefail
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export WANDB_MODE=offline WANDB_ERROR_REPORTING=false ISOTRAIN_CACHE=$scratch/cache
export PATH=$scratch/env/bin:$PATH

# new_project NAME URL: it must depend on that URL, and train as the checkout does.
new_project() {
    python -c "import importlib.util as u; assert not u.find_spec('project'), 'project is installed'"
    isotrain new "$1"
    cd "$1"
    grep -F "\"isotrain @ $2\"" pyproject.toml
    python "$checkout/scripts/check_curve.py"
    ln -s "$scratch/env" .venv  # installing torch once is enough
    make train ARGS="trainer.max_steps=5 run_dir=outputs/first"
    isotrain sample outputs/first --prompt "The " --tokens 20
}

"${PYTHON:-$checkout/.venv/bin/python}" -m venv env
pip wheel --quiet --no-deps "$checkout"
wheel=$(echo "$scratch"/*.whl)
pip install --quiet --no-compile -c "$checkout/constraints.txt" "$wheel" pytest ruff
(new_project from_wheel "file://$wheel"; make lint test)

url=git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)
pip uninstall --quiet --yes isotrain from_wheel
pip install --quiet -c "$checkout/constraints.txt" "$url"
(new_project from_git "${url/file:\/\//file://localhost}")
