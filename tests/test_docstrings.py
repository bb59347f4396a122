"""Every public docstring stands alone, and every public signature is short and typed."""

import importlib
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import pytest

import gradtx
from gradtx.core.transformation import Transform
from gradtx.optimizers.recipe import Optimizer
from tests.flax_nnx import nnx

MODULES = ["", ".contrib", ".schedules", ".tree_utils", ".tree", ".testing"]
MODULES += [".nnx"] * (nnx is not None)


def exported():
    for module in (importlib.import_module("gradtx" + name) for name in MODULES):
        for thing in (getattr(module, name) for name in module.__all__):
            is_code = inspect.isclass(thing) or inspect.isroutine(inspect.unwrap(thing))
            if is_code and thing.__module__.startswith("gradtx."):
                yield thing


PUBLIC = list(dict.fromkeys(exported()))
BASES = gradtx.Rule, gradtx.LeafRule
TRANSFORMS = [x for x in PUBLIC if inspect.isclass(x) and issubclass(x, Transform)]


def label(thing):
    return f"{thing.__module__.removeprefix('gradtx.')}.{thing.__name__}"


def own_docstring(thing):
    return inspect.cleandoc(thing.__doc__ or "")


def section(thing, title):
    found = re.search(rf"^(?:{title}):\n((?:    .*\n|\n)+)", own_docstring(thing) + "\n", re.M)
    return found[1] if found else ""


def is_record(thing):
    """A state or an enumeration, which users read and seldom build."""
    return inspect.isclass(thing) and (issubclass(thing, tuple) or hasattr(thing, "__members__"))


def arguments(thing):
    return list(getattr(thing, "__members__", None) or inspect.signature(thing).parameters)


@pytest.mark.parametrize("thing", PUBLIC, ids=label)
def test_a_docstring_explains_each_argument_and_has_an_example(thing):
    explained = re.findall(r"^    \**(\w+): \S", section(thing, "Args|Attributes"), re.M)
    assert explained == arguments(thing)
    if not is_record(thing):
        assert ">>> " in section(thing, "Examples")
        assert "tx.init(1.0)" not in thing.__doc__
    if thing in TRANSFORMS and thing not in BASES:
        assert re.search(r"^Sparse gradients: ", own_docstring(thing), re.M)
    if thing in TRANSFORMS and issubclass(thing, Optimizer):
        assert re.search(r"^Papers?: ", own_docstring(thing), re.M)


@pytest.mark.parametrize("thing", [x for x in PUBLIC if not is_record(x)], ids=label)
def test_a_signature_prints_short_type_names_that_resolve(thing):
    signature = inspect.signature(thing)
    parameters = [x.replace(default=x.empty) for x in signature.parameters.values()]
    types = str(signature.replace(parameters=parameters))
    assert not re.search(r"collections\.|typing\.|gradtx\.|numpy\.|_src", types)
    assert " object at 0x" not in str(signature)
    hints = typing.get_type_hints(thing.__init__ if inspect.isclass(thing) else thing)
    untyped = [
        name
        for name, each in signature.parameters.items()
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        and hints.get(name, typing.Any) is typing.Any
    ]
    assert not untyped


def test_the_reference_has_each_public_name_once():
    pages = (Path(__file__).parents[1] / "docs" / "reference").glob("*.md")
    names = [x for page in pages for x in re.findall(r"^::: (.*)", page.read_text(), re.M)]
    listed = [pkgutil.resolve_name(x) for x in names if nnx or not x.startswith("gradtx.nnx.")]
    assert sorted(map(label, listed)) == sorted(map(label, PUBLIC))
