"""Runs several `isotrain` commands, given as JSON, paying once for the import of transformers."""

import json
import multiprocessing
import runpy
import sys

import peft  # noqa: F401
from transformers import AutoModelForCausalLM, modeling_utils  # noqa: F401

for arguments in json.loads(sys.argv[1]):
    sys.argv = ["isotrain", *arguments]
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=runpy.run_module, args=("isotrain", None, "__main__"))
    process.start()
    process.join()
    assert process.exitcode == 0, f"{arguments} ended with {process.exitcode}"
