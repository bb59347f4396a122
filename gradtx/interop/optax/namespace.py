"""The names of ``gradtx.optax`` and its submodules: optax's, with gradtx's objects swapped in."""

import functools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import optax

import gradtx
from gradtx.core.transformation import Transform
from gradtx.interop.optax import adapter, rounding
from gradtx.interop.optax.recipe import Constructor
from gradtx.rule.slots import COUNT, LEAF_COUNTS
from gradtx.tree_utils.stage_states import with_entry

_FUNCTIONS = """
    apply_updates global_norm per_example_global_norm_clip periodic_update skip_large_updates
    skip_not_finite
"""


@functools.wraps(optax.tree.set)
def _tree_set(tree: Any, filtering: Any = None, /, **kwargs: Any) -> Any:
    def is_set(node: object) -> bool:
        """A stage of gradtx's own also counts each leaf's steps, for its bias correction."""
        return isinstance(node, Mapping) and LEAF_COUNTS in node and node[COUNT] is kwargs[COUNT]

    def mended(node: Any) -> Any:
        return with_entry(node, "", COUNT, node[COUNT]) if is_set(node) else node

    tree = optax.tree.set(tree, filtering, **kwargs)
    has_own = COUNT in kwargs and any(map(is_set, jax.tree.leaves(tree, is_set)))
    return jax.tree.map(mended, tree, is_leaf=is_set) if has_own else tree


def _swaps() -> Iterator[tuple[Any, Any]]:
    """Yields each of optax's objects that gradtx implements, and the one to use for it."""
    for theirs, ours in (optax, gradtx), (optax.contrib, gradtx.contrib):
        for name in (x for x in ours.__all__ if x in vars(theirs)):
            old, new = getattr(theirs, name), getattr(ours, name)
            if isinstance(new, type) and issubclass(new, Transform):
                yield old, adapter.adapted(Constructor(old, new))
            elif name in _FUNCTIONS.split() or name in gradtx.schedules.__all__:
                yield old, new
    yield optax.tree.set, _tree_set
    yield optax.MultiSteps, adapter.MultiSteps
    yield optax.incremental_update, rounding.incremental_update
    yield optax.inject_hyperparams, adapter.inject_hyperparams
    yield optax.inject_stateful_hyperparams, adapter.inject_hyperparams


_OURS = {id(theirs): ours for theirs, ours in _swaps()}
del _OURS[id(optax.constant_schedule)]  # It returns the number itself, which programs log as JSON.


def swapped(theirs: object) -> Any:
    return _OURS.get(id(theirs), theirs)


def fill(module: types.ModuleType, source: types.ModuleType = optax) -> None:
    """Gives a module the public names of one of optax's, and makes its submodules importable."""
    public = {name: x for name, x in vars(source).items() if not name.startswith("_")}
    for name, value in public.items():
        if isinstance(value, types.ModuleType) and value.__name__.startswith("optax."):
            inner = types.ModuleType(f"{module.__name__}.{name}", value.__doc__)
            fill(inner, value)
            value = sys.modules[inner.__name__] = inner
        elif getattr(ours := swapped(value), "__wrapped__", None) is value:
            _claim(ours, module, name)
        setattr(module, name, swapped(value))
    module.__all__ = list(getattr(source, "__all__", public))  # type: ignore[attr-defined]

    def other(name: str) -> Any:
        """Finds private and deprecated names."""
        if name.startswith("__") and name != "__version__":
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return swapped(getattr(source, name))

    module.__getattr__ = other  # type: ignore[method-assign]


def _claim(function: Any, module: types.ModuleType, name: str) -> None:
    """Has ``pickle`` and config libraries find the function here, and not optax's by its name."""
    if not function.__module__.startswith("gradtx.optax"):
        function.__module__, function.__qualname__ = module.__name__, name
