"""Many cases in one launch of ranks, each of them a test with a name of its own."""

import functools
import re
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.harness import on_ranks

FOLDER = "FOLDER"  # in a case, it becomes a temporary folder that all the cases share


def cases_on_ranks(world_size, check, cases, **options):
    """A parametrised test that runs `check(*case)`. The first case launches all selected ones."""
    cases, errors = list(cases), {}

    @pytest.mark.xdist_group(f"{check.__name__}-{world_size}")
    @pytest.mark.parametrize("number", range(len(cases)), ids=list(map(_name, cases)))
    def test(request, number):
        if number not in errors:
            own = (item for item in request.session.items if item.obj is request.function)
            selected = {n: cases[n] for n in (item.callspec.params["number"] for item in own)}
            errors.update(run_cases(world_size, check, selected, **options))
        if errors[number]:
            pytest.fail(errors[number], pytrace=False)

    return test


def run_cases(world_size, check, cases, **options):
    """Each case's error, or None. A failure may leave ranks stuck, so new ones run the rest."""
    errors = {}
    while left := {key: case for key, case in cases.items() if key not in errors}:
        with tempfile.TemporaryDirectory() as passed, tempfile.TemporaryDirectory() as folder:
            filled = {
                key: [Path(folder) if x is FOLDER else x for x in case]
                for key, case in left.items()
            }
            try:
                on_ranks(_in_turn, world_size, check, filled, passed, **options)
                error = None
            except AssertionError as failure:
                error = str(failure)
            failed = [key for key in left if not Path(passed, str(key)).exists()]
        errors |= dict.fromkeys(left.keys() - failed)
        if error:  # with none left over, the ranks failed as they ended
            errors[(failed or list(left)[-1:])[0]] = error
    return errors


def _in_turn(check, cases, passed):
    for key, case in cases.items():
        check(*case)
        dist.barrier()
        Path(passed, str(key)).touch()


def call(check, *arguments):
    """For cases that begin with their own function."""
    check(*arguments)


def _name(case):
    def word(value):
        if isinstance(value, functools.partial):
            return word(value.func)
        if isinstance(value, dict):
            return ",".join(f"{key}={word(one)}" for key, one in value.items())
        return re.sub(r"\s+", "_", getattr(value, "__name__", None) or str(value))

    return "-".join(filter(None, (word(value) for value in case if value is not FOLDER)))
