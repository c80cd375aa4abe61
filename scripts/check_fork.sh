#!/usr/bin/env bash
# A fork of the last commit is renamed and edited, takes a change to the whole engine, and trains.
set -euo pipefail
python=${PYTHON:-$PWD/.venv/bin/python}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export WANDB_MODE=offline WANDB_ERROR_REPORTING=false ISOTRAIN_CACHE=$scratch/cache
git() { command git -c user.name=check -c user.email=check@localhost -c commit.gpgsign=false "$@"; }

"$python" scripts/check_curve.py
git clone --quiet -c advice.detachedHead=false . "$scratch/upstream"
git -C "$scratch/upstream" checkout --quiet -B upstream
git clone --quiet "$scratch/upstream" "$scratch/fork"

cd "$scratch/fork"
export PYTHONPATH=$PWD/src
make rename NAME=renamed_fork PYTHON="$python"
git add -A
if git diff --cached --name-only | grep -Ev '^(src/renamed_fork|tests/project|conf/[a-z]+)/'; then
    echo "make rename changed these files, which are not the project's." >&2
    exit 1
fi
git commit --quiet -m "Rename the project"
cat >> src/renamed_fork/model.py <<'PYTHON'


class Edited(GPT):
    def forward(self, batch):
        return super().forward(batch) | {"edited": torch.tensor(len(batch["tokens"]))}
PYTHON
perl -pi -e 's/model\.GPT/model.Edited/' conf/model/project.yaml
git commit --quiet -am "Edit the project"

cd "$scratch/upstream"
git grep -lw UserError -- ':!tests/release/stored' | xargs perl -pi -e 's/\bUserError\b/Mistake/g'
echo "# A later release." | tee -a Makefile pyproject.toml conf/train.yaml > /dev/null
git commit --quiet -am "Rename a class that the whole engine uses"

cd "$scratch/fork"
git pull --no-rebase --no-edit | tail -1
"$python" -c "from isotrain import Mistake"
"$python" scripts/check_curve.py
"$python" train.py experiment=project sharding=zero device=cpu trainer.max_steps=5 run_dir=run
grep -q '"train/edited": 1.0' run/metrics.jsonl
echo "The fork merged, and trains its own model."
