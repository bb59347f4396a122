"""Flushing an NNX model at the moment when anything but gradtx reads its lagging rows.

An NNX step changes the model in place, so there is no ``state.params`` to put in between. Instead,
each variable that lags gets a subclass of its own type. The first use of any of them flushes them
all, and gives them their types back.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
from flax import nnx

from gradtx.base import jax_internals
from gradtx.base.aliases import PyTree, TransformationLike
from gradtx.base.paths import Path, path_of
from gradtx.rule.slots import CLOCK
from gradtx.state.flush import flush


@dataclasses.dataclass(frozen=True, eq=False)
class OwedFlush:
    """The flush that a model and its optimizer need.

    Attributes:
        pair: The variables of the parameters, and those of the optimizer's state.
        tables: The paths of the parameters that may lag.
    """

    tx: TransformationLike
    pair: tuple[PyTree, PyTree]
    tables: Collection[Path]

    @functools.cached_property
    def lagging(self) -> dict[int, Any]:
        """The variables that the flush changes, by their position among all."""
        nodes = jax.tree.leaves_with_path(self.pair, _is_variable)
        paths = [path_of(keys[1:]) for keys, _ in nodes]
        return {
            n: variable
            for n, (path, (_, variable)) in enumerate(zip(paths, nodes, strict=True))
            if CLOCK in path or any(path[start:] in self.tables for start in range(len(path)))
        }

    def watch(self) -> None:
        for variable in self.lagging.values():
            if not isinstance(variable, _Watched):
                _put(variable, _Held(self, variable.get_raw_value()))
                object.__setattr__(variable, "__class__", _watched_type(variable.__class__))

    def stop_watching(self) -> None:
        for variable in (x for x in self.lagging.values() if isinstance(x, _Watched)):
            object.__setattr__(variable, "__class__", type(variable).__bases__[1])
            _put(variable, variable.get_raw_value().value)

    def pay(self) -> None:
        self.stop_watching()
        try:
            with jax_internals.outside_any_trace():  # The reader may be in a jitted function.
                new = jax.tree.leaves(flush(self.tx, *nnx.as_pure(self.pair)))
        except BaseException:
            self.watch()
            raise
        for position, variable in self.lagging.items():
            _put(variable, new[position])

    def is_for(self, params: PyTree) -> bool:
        """Returns false if a variable of the model has been replaced, added or removed."""
        old, new = (list(map(id, jax.tree.leaves(x, _is_variable))) for x in (self.pair[0], params))
        return old == new


class _Held(NamedTuple):
    """The value of a watched variable. Flax's variables have no room for another attribute."""

    owed: OwedFlush
    value: Any


@contextlib.contextmanager
def unwatched(optimizer: nnx.Optimizer, model: object = None) -> Iterator[list[OwedFlush]]:
    """Lets gradtx read the stored rows. Yields a list with the flush that is owed, if any.

    Whatever the list holds afterward is watched again.
    """
    variables = jax.tree.leaves(optimizer.opt_state, _is_variable)
    watched = next((x for x in variables if isinstance(x, _Watched)), None)
    owed = [] if watched is None else [_owed_by(watched)]
    try:
        for each in owed:
            each.stop_watching()
        if owed and model is not None and not owed[0].is_for(nnx.state(model, optimizer.wrt)):
            owed[0].pay()  # A new table must not get the steps that the old one missed.
            owed.clear()
        yield owed
    finally:
        for each in owed:
            each.watch()


class _Watched:
    """The first base of a lagging variable's type. The second is its own type."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """Stands in for Flax's, which would make JAX rebuild the variable with this type."""
        jax.tree_util.register_pytree_with_keys(cls, _flatten, _unflatten)

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":  # isinstance asks for it, and reads no rows.
            return type(self).__bases__[1]
        _owed_by(self).pay()
        return getattr(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        _owed_by(self).pay()
        setattr(self, name, value)


@functools.cache
def _watched_type(own: Any) -> type:
    return type(own)(own.__name__, (_Watched, own), {"__slots__": ()})


def _owed_by(variable: Any) -> OwedFlush:
    watched = type(variable)
    object.__setattr__(variable, "__class__", watched.__bases__[1])
    held = variable.get_raw_value()
    object.__setattr__(variable, "__class__", watched)
    return held.owed


def _put(variable: Any, value: object) -> None:
    with jax_internals.outside_any_trace():
        variable.set_raw_value(value)


def _flatten(variable: Any) -> tuple[Any, Any]:
    _owed_by(variable).pay()
    children, structure = jax.tree.flatten_with_path(variable, lambda x: x is not variable)
    return [(keys[0], child) for keys, child in children], structure


def _unflatten(structure: Any, children: Any) -> Any:
    return jax.tree.unflatten(structure, children)


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)
