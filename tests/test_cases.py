"""The helper that names cases must not lose a failure."""

import os

import torch.distributed as dist

from tests.cases import run_cases


def behave(how):
    if dist.get_rank() == 1 and how == "raise":
        raise KeyError("only here")
    if dist.get_rank() == 0 and how == "crash":
        os._exit(3)


def test_a_failure_on_one_rank_belongs_to_its_case_and_hides_no_other():
    errors = run_cases(2, behave, dict(enumerate([["pass"], ["raise"], ["pass"], ["crash"]])))
    assert errors[0] is errors[2] is None
    assert "only here" in errors[1] and "exit codes [3," in errors[3]
