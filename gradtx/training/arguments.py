"""Handling a jitted step's static arguments, and arrays that cannot be donated."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from gradtx.base.aliases import Params, PyTree
from gradtx.base.paths import Leaves, Path, quote
from gradtx.interop.frameworks import Static, with_static_leaves
from gradtx.sparse.indexing import check_fits_32_bits
from gradtx.training.microbatches import Batch


class StaticArguments:
    """Marks the arguments in ``static_argnames`` as static, whether passed by name or position."""

    def __init__(self, loss_fn: Callable[..., object], names: str | Iterable[str]) -> None:
        self.names = (names,) if isinstance(names, str) else tuple(names)
        declared = [*inspect.signature(loss_fn).parameters.values()][1:] if self.names else []
        known = [x.name for x in declared]
        takes_any = any(x.kind is x.VAR_KEYWORD for x in declared)
        for name in (x for x in self.names if x not in known and not takes_any):
            raise ValueError(
                f"train_step: static_argnames has {name!r}, but the loss's arguments after the "
                f"first are {known}."
            )
        in_order = [x.name for x in declared if x.kind <= x.POSITIONAL_OR_KEYWORD]
        self.positions = {n: name for n, name in enumerate(in_order) if name in self.names}

    def batch(self, args: tuple[Any, ...], kwargs: dict[str, Any], caller: str) -> Batch:
        """Checks the loss's arguments, and returns them in a form that ``jit`` takes."""
        if not (self.names or kwargs) and all(isinstance(x, jax.Array) for x in args):
            return Batch(args, kwargs)
        check_fits_32_bits((args, kwargs), caller)
        return with_static_leaves(self.wrapped(args, kwargs))

    def wrapped(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        if not self.names:
            return Batch(args, kwargs)
        return Batch(
            tuple(self._wrapped(self.positions.get(n), x) for n, x in enumerate(args)),
            {name: self._wrapped(name, x) for name, x in kwargs.items()},
        )

    def _wrapped(self, name: str | None, value: object) -> object:
        if name not in self.names:
            return value
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"train_step: {name!r} is in static_argnames, so it must be hashable, but it is a "
                f"{type(value).__name__}. Pass a tuple or a frozen dataclass, or remove the name."
            ) from None
        return Static(value)


@contextlib.contextmanager
def explain_donation_errors(
    given: Callable[[], tuple[Params, PyTree]], advice: str
) -> Iterator[None]:
    """Replaces JAX's donation error with one that names the array that was passed twice.

    Args:
        given: Returns the parameters and the batch. It is called only after an error.
        advice: How to tie two parameters in the caller's framework.
    """
    try:
        yield
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        if "donat" not in str(error):
            raise
        params, batch = given()
        first: dict[int, Path] = {}
        for path, leaf in Leaves(params).items():
            if isinstance(leaf, jax.Array) and first.setdefault(id(leaf), path) != path:
                raise ValueError(
                    f"train_step: {quote(first[id(leaf)])} and {quote(path)} are one array, which "
                    "cannot be donated twice. A step would also update the two separately.\n"
                    f"  To tie them, {advice}. To train them separately, copy one with jnp.copy."
                ) from None
        for leaf in (x for x in jax.tree.leaves(batch) if id(x) in first):
            raise ValueError(
                f"train_step: the batch holds the array of {quote(first[id(leaf)])}, which the "
                "step donates.\n  Give the batch a copy, from jax.tree.map(jnp.copy, ...)."
            ) from None
        raise
