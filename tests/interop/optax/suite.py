"""Runs the tests in optax's wheel with gradtx's objects in place of its own.

usage: python -m tests.interop.optax.suite [pytest's arguments]

A test that fails must be in ``differences.py``, which names the documented difference.
"""

import builtins
import re
import sys
import types
from pathlib import Path

import optax
import pytest

import gradtx

FILES = """
    _src/alias _src/base _src/combine _src/factorized _src/float64 _src/lbfgs _src/linesearch
    _src/lookahead _src/numerics _src/transform _src/update _src/utils
    contrib/_common contrib/_muon contrib/_privacy contrib/_reduce_on_plateau contrib/_sam
    contrib/_schedule_free schedules/* transforms/* tree_utils/*
"""
NAMESPACES = [
    (optax, gradtx),
    (optax.contrib, gradtx.contrib),
    (optax.tree, gradtx.tree),
    (optax.tree_utils, gradtx.tree_utils),
]
OURS = {
    id(getattr(theirs, name)): getattr(ours, name)
    for theirs, ours in NAMESPACES
    for name in ours.__all__
    if name in vars(theirs) and not isinstance(getattr(ours, name), types.ModuleType)
}


class Swapped:
    """One of optax's modules, in which each public object is gradtx's of the same name."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        found = getattr(self._module, name)
        return Swapped(found) if isinstance(found, types.ModuleType) else OURS.get(id(found), found)


def swapping(real_import):
    def import_(name, globals=None, *args, **kwargs):
        module = real_import(name, globals, *args, **kwargs)
        in_a_test = (globals or {}).get("__name__", "").endswith("_test")
        return Swapped(module) if in_a_test and name.split(".")[0] == "optax" else module

    return import_


def pytest_configure():
    builtins.__import__ = swapping(builtins.__import__)


@pytest.fixture(autouse=True)
def _step_size_by_position(request, monkeypatch):
    """Puts the step size at ``state[-1][0]``, where these cases read it, so they test gradtx."""
    if not request.node.nodeid.startswith("_src/linesearch_test.py::Backtracking"):
        return

    def chain(*stages):
        tx = gradtx.chain(*stages)

        def update(updates, state, *args, **kwargs):
            updates, own = tx.update(updates, state[0], *args, **kwargs)
            return updates, (own, (gradtx.tree.get(own, "learning_rate"),))

        return optax.GradientTransformationExtraArgs(lambda params: (tx.init(params),), update)

    if re.fullmatch(r"test_linesearch\d+", request.node.name):
        monkeypatch.setitem(OURS, id(optax.chain), chain)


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
    options = ["-p", "tests.interop.optax.suite", "-p", "no:cacheprovider", "-c", "/dev/null"]
    options += ["--noconftest"]  # Ours makes dtype promotion strict.
    sys.exit(pytest.main([*options, f"--rootdir={root}", *files, *sys.argv[1:]]))
