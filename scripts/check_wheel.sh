#!/usr/bin/env bash
# Install the wheel into a new environment outside the checkout, and train there.
set -euo pipefail
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$checkout/.venv/bin/python" -m venv env
env/bin/pip wheel --quiet --no-deps "$checkout"
env/bin/pip install --quiet -c "$checkout/constraints.txt" ./*.whl
WANDB_MODE=offline env/bin/isotrain train optimizer=adamw sharding=zero trainer.max_steps=20 run_dir=run
env/bin/isotrain sample run --prompt "The " --tokens 20
WANDB_MODE=offline env/bin/python -c "import isotrain; isotrain.load(isotrain.train('trainer.max_steps=2'))"
