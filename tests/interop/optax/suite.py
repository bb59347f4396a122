"""Runs the tests in optax's wheel with ``gradtx.optax`` in optax's place.

usage: python -m tests.interop.optax.suite [pytest's arguments]

A test that fails must be in ``differences.py``, which names the documented difference.
"""

import re
import sys
from pathlib import Path

import optax
import pytest

FILES = """
    _src/alias _src/base _src/combine _src/factorized _src/float64 _src/lbfgs _src/linesearch
    _src/lookahead _src/numerics _src/transform _src/update _src/utils
    contrib/_common contrib/_muon contrib/_privacy contrib/_reduce_on_plateau contrib/_sam
    contrib/_schedule_free schedules/* transforms/* tree_utils/*
"""


def pytest_collection_modifyitems(items):
    from tests.interop.optax.differences import DIFFERENCES

    for item in items:
        name = f"{item.path.stem}::{item.name}"
        for reason, patterns in DIFFERENCES.items():
            if any(re.fullmatch(pattern, name) for pattern in patterns.split()):
                item.add_marker(pytest.mark.xfail(reason=reason))


if __name__ == "__main__":
    root = Path(optax.__file__).parent
    files = [str(x) for name in FILES.split() for x in sorted(root.glob(f"{name}_test.py"))]
    options = ["-p", "tests.interop.optax.swap", "-p", "tests.interop.optax.suite"]
    options += ["-p", "no:cacheprovider", "-c", "/dev/null"]
    options += ["--noconftest"]  # Ours makes dtype promotion strict.
    sys.exit(pytest.main([*options, f"--rootdir={root}", *files, *sys.argv[1:]]))
