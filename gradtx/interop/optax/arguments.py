"""Arguments that optax programs use, and that gradtx's own constructors take for mistakes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from gradtx.base import dtypes
from gradtx.base.aliases import PyTree
from gradtx.base.selectors import FrozenMap
from gradtx.contrib import MuonDimensionNumbers
from gradtx.engine.stage import Stage
from gradtx.rule.fields import Signed
from gradtx.rule.value import Value, shown
from gradtx.sparse.indexing import is_concrete


@dataclasses.dataclass(frozen=True, repr=False)
class _Wrapped:
    """A function among the arguments, with none of the attributes that would have it checked."""

    function: Callable[[Any], Any]
    convert: Callable[[Any], Any] | None = None

    def __call__(self, argument: Any) -> Any:
        result = self.function(argument)
        return self.convert(result) if self.convert else result

    def __repr__(self) -> str:
        return shown(self.function)


def with_any_sign(rate: Any) -> Any:
    """Lets a negative rate through, with which a program ascends."""
    if hasattr(rate, "levels"):
        return (
            _Wrapped(rate) if any(isinstance(x, float) and x < 0 for x in rate.levels()) else rate
        )
    is_number = dtypes.dtype_of(rate) is not None and not dtypes.shape_of(rate)
    return Signed(rate) if is_number and is_concrete(rate) and np.asarray(rate) < 0 else rate


def as_mask(mask: Any) -> Any:
    """Lets a mask have 0 and 1 for booleans."""
    return _converted(mask, _as_booleans)


def as_dimension_numbers(given: Any) -> Any:
    """Swaps optax's ``MuonDimensionNumbers`` for gradtx's."""
    return _converted(given, _with_our_numbers)


def _converted(given: Any, convert: Callable[[PyTree], PyTree]) -> Any:
    """Converts a tree, or a function's result. An Equinox module is a tree, and callable."""
    if callable(given) and jax.tree_util.all_leaves([given]):
        return given if isinstance(given, Value) else _Wrapped(given, convert)
    return convert(given)


def _with_our_numbers(tree: PyTree) -> PyTree:
    def is_theirs(x: object) -> bool:
        return isinstance(x, optax.contrib.MuonDimensionNumbers)

    return jax.tree.map(
        lambda x: MuonDimensionNumbers(*x) if is_theirs(x) else x, tree, is_leaf=is_theirs
    )


def _as_booleans(mask: PyTree) -> PyTree:
    def is_flag(x: Any) -> bool:
        return (
            dtypes.is_kind(x, np.number)
            and not dtypes.shape_of(x)
            and is_concrete(x)
            and x in (0, 1)
        )

    has_numbers = any(map(is_flag, jax.tree.leaves(mask)))
    return jax.tree.map(lambda x: bool(x) if is_flag(x) else x, mask) if has_numbers else mask


def check_no_globs(name: str, tx: Any) -> None:
    """Refuses gradtx's selectors where they decide the form of the state, since optax has none."""
    own = (
        getattr(tx, "mask", None),
        getattr(tx, "freeze_mask", None),
        getattr(tx, "param_labels", None),
    )
    if isinstance(tx, Stage) and any(isinstance(x, str | tuple | FrozenMap) and x for x in own):
        raise TypeError(
            f"{name} takes a tree or a function here, as in optax. gradtx.{name} takes globs, and "
            "works in the same chains."
        )
