#!/usr/bin/env bash
# Install the wheel, and then the last commit by its git URL, outside the checkout, and train there.
set -euo pipefail
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

trains() {
    env/bin/isotrain train optimizer=adamw sharding=zero trainer.max_steps=20 "run_dir=$1"
    env/bin/isotrain sample "$1" --prompt "The " --tokens 20
    env/bin/python -c "import isotrain; isotrain.load(isotrain.train('trainer.max_steps=2').path)"
}

export WANDB_MODE=offline WANDB_ERROR_REPORTING=false
"$checkout/.venv/bin/python" -m venv env
env/bin/pip wheel --quiet --no-deps "$checkout"
env/bin/pip install --quiet -c "$checkout/constraints.txt" ./*.whl
trains wheel

env/bin/pip uninstall --quiet --yes isotrain
env/bin/pip install --quiet -c "$checkout/constraints.txt" "git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)"
trains git
