"""The program behind ``make check-device``."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests import recorded
from tests.devices import check, reruns


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", reruns.CASES)
def test_two_runs_with_repeated_ids_are_bit_identical(name):
    reruns.check(name)


@pytest.mark.slow
def test_it_counts_what_passes_what_fails_and_what_misses_the_deadline(capsys):
    right = recorded.imported_cases()[0]
    wrong = {**right, "steps": right["steps"][1:]}
    checks = [("runs", "right", check.replay, right), ("runs", "wrong", check.replay, wrong)]
    outcomes = check.run_checks(checks, 1, time.monotonic() + 600)
    assert +outcomes["runs"] == {"passed": 1, "failed": 1}
    assert "FAILED runs: wrong" in capsys.readouterr().out
    assert check.run_checks(checks, 1, time.monotonic()) == {"runs": {"not run": 2}}


@pytest.mark.slow
def test_the_main_process_opens_no_device_and_a_tpu_gets_one_worker():
    code = (
        "import jax; jax.config.update('jax_platforms', 'absent')\n"
        "import gradtx, tests.devices.check as check; check.main()"
    )
    command = sys.executable, "-c", code, "--first", "3", "--workers", "1"
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert output.count(": 1 passed") == 3
    assert (check.worker_count("tpu", 16), check.worker_count("gpu", 16)) == (1, 16)
