"""Sweep: `python sweep.py optimizer.lr=1e-3,3e-3 seed=0,1`. The same command goes on with it."""

import sys

from isotrain.commands import sweeping

if __name__ == "__main__":
    sweeping.main(sys.argv[1:])
