"""The loss along one direction, as a function of the step size."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import ArrayLike, DType, Params, Updates
from gradtx.base.paths import Leaves, Path
from gradtx.engine import matching
from gradtx.engine.flow import Flow
from gradtx.sparse.rows import SparseRows

Grads: TypeAlias = dict[Path, Array]
T = TypeVar("T")

_REQUIRED_KEYWORDS = "value", "grad", "value_fn"


@dataclasses.dataclass(frozen=True)
class Objective:
    """A ``value_fn`` that computes its own gradient, as the one that ``train_step`` passes does.

    A complex gradient is the conjugate of what ``jax.grad`` returns.
    """

    value_and_grad: Callable[[Params], tuple[Array, Updates]]

    def __call__(self, params: Params) -> Array:
        return self.value_and_grad(params)[0]


class Point(NamedTuple):
    """A step size, the loss there, and the derivative of the loss with respect to the step size."""

    size: Array
    value: Array
    slope: Array


class Line:
    """Evaluates the loss at ``params + size * updates``.

    Only the leaves that reach the line search move. Any other parameters stay where they are.
    """

    def __init__(self, flow: Flow, name: str, dtype: DType) -> None:
        flow.densify(f"{name} needs the whole array")
        missing = [key for key in _REQUIRED_KEYWORDS if key not in flow.extra_args]
        if missing or flow.params is None:
            raise TypeError(
                f"{name} needs {', '.join(missing) or 'params'}. Call update(grads, state, params, "
                "value=loss, grad=grads, value_fn=loss_of_params), or use gradtx.train_step."
            )
        self._params, self._dtype = flow.params, dtype
        self._starts = {leaf.path: leaf.weights(name) for leaf in flow}
        self._directions = {leaf.path: leaf.values.astype(leaf.dtype) for leaf in flow}
        self._loss = _bind_keywords(flow.extra_args, name)
        given = Leaves(flow.extra_args["grad"])
        problem = f"{name}: grad does not match the gradients"
        matching.check_paths(given, self._starts, flow.params, problem)
        self.grads = self._dense_grads(given)
        zero = jnp.zeros((), dtype)
        # Callers pass either JAX's complex gradient or its conjugate, so compute it again.
        if any(map(jnp.iscomplexobj, self.grads.values())):
            self.grads = self.at(zero)[1]
        self.start = Point(zero, flow.loss(name).astype(dtype), self._slope(self.grads))

    def value_at(self, size: Array) -> Array:
        return jnp.asarray(self._loss(self._all_params(self._moved(size))), self._dtype)

    def at(self, size: Array) -> tuple[Point, Grads]:
        """Evaluates the loss, its slope and its gradient, which is in ``jax.grad``'s convention."""
        moved = self._moved(size)
        if isinstance(self._loss, Objective):
            value, tree = self._loss.value_and_grad(self._all_params(moved))
            grads = {path: x.conj() for path, x in self._dense_grads(Leaves(tree)).items()}
        else:
            value, found = jax.value_and_grad(
                lambda searched: self._loss(self._all_params(searched))
            )(moved)
            grads = self._dense_grads(found)
        return Point(size, jnp.asarray(value, self._dtype), self._slope(grads)), grads

    def _moved(self, size: Array) -> Grads:
        """Moves the parameters by a step of this size, rounded as ``apply_updates`` would round."""
        moved = {path: x + size * self._directions[path] for path, x in self._starts.items()}
        return {path: x.astype(dtypes.dtype_of(self._params[path])) for path, x in moved.items()}

    def _all_params(self, searched: Grads) -> Params:
        return self._params.rebuild({**self._params, **searched})

    def _dense_grads(self, grads: Mapping[Path, Array | SparseRows]) -> Grads:
        def dense(grad: Array | SparseRows) -> Array:
            return grad.to_dense() if isinstance(grad, SparseRows) else grad

        return {path: jnp.asarray(dense(grads[path]), x.dtype) for path, x in self._starts.items()}

    def _slope(self, grads: Grads) -> Array:
        products = (jnp.sum(grads[path] * x).real for path, x in self._directions.items())
        return sum(products, jnp.zeros((), self._dtype)).astype(self._dtype)


def _bind_keywords(extra_args: dict[str, Any], name: str) -> Callable[[Params], ArrayLike]:
    """Returns ``value_fn`` with the other keyword arguments of ``update`` bound to it."""
    value_fn = extra_args["value_fn"]
    keywords = {k: x for k, x in extra_args.items() if k not in (*_REQUIRED_KEYWORDS, "grad_fn")}
    if not keywords:
        return value_fn
    try:
        inspect.signature(value_fn).bind_partial(**keywords)
    except TypeError as error:
        raise TypeError(
            f"{name} passes the other keyword arguments of update to value_fn, which {error}."
        ) from None
    return functools.partial(value_fn, **keywords)


def choose(condition: Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def excess(error: Array) -> Array:
    """Measures by how much a condition fails: 0 if it holds, and infinity if the loss is NaN."""
    return jnp.where(jnp.isnan(error), jnp.inf, jnp.maximum(error, 0))
