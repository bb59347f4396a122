"""Gives other people's code ``gradtx.optax`` wherever it imports optax.

It is a pytest plugin, and runs a script too: ``python swap.py SCRIPT``. It imports nothing from
``tests``, since other projects have a package of that name.
"""

import builtins
import inspect
import os
import runpy
import sys
import types

import pytest

steps = []


class Swapped:
    """One of optax's modules, private ones too, with the objects of ``gradtx.optax``."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        from gradtx.interop.optax.namespace import swapped

        found = getattr(self._module, name)
        return Swapped(found) if isinstance(found, types.ModuleType) else swapped(found)


def install():
    from gradtx.interop.optax.adapter import Adapter

    real_import, real_update = builtins.__import__, Adapter.update

    def import_(name, globals=None, *args, **kwargs):
        module = real_import(name, globals, *args, **kwargs)
        importer = (globals or {}).get("__name__") or ""
        is_inside = importer.split(".")[0] in ("optax", "gradtx") and not importer.endswith("_test")
        return Swapped(module) if name.split(".")[0] == "optax" and not is_inside else module

    def update(*args):
        steps.append(None)
        return real_update(*args)

    builtins.__import__, Adapter.update = import_, update


def pytest_addoption(parser):
    parser.addoption("--real-optax", action="store_true", help="swap nothing")
    parser.addoption("--naming", help="keep only the tests whose source has this word")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(args):
    if "--real-optax" not in args:
        install()


def pytest_collection_modifyitems(config, items):
    if word := config.getoption("--naming"):
        items[:] = [x for x in items if word in inspect.getsource(x.function)]


@pytest.fixture(autouse=True)
def _record_use(record_property):
    before = len(steps)
    yield
    record_property("adapted", len(steps) > before)


if __name__ == "__main__":
    install()
    sys.argv, sys.path[0] = sys.argv[1:], os.path.dirname(sys.argv[1])
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit(0 if steps else "The script took no step with gradtx.")
