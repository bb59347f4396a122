"""The arguments of a jitted step: which are static, and which cannot be donated."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from gradtx.aliases import PyTree
from gradtx.frameworks import Static
from gradtx.paths import Leaves, Path, quote
from gradtx.training.microbatches import Batch


class StaticArguments:
    """Those that ``static_argnames`` names, whether a call passes them by name or by position."""

    def __init__(self, loss_fn: Callable[..., Any], names: str | Iterable[str]) -> None:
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

    def wrapped(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        if not self.names:
            return Batch(args, kwargs)
        return Batch(
            tuple(self._wrapped(self.positions.get(n), x) for n, x in enumerate(args)),
            {name: self._wrapped(name, x) for name, x in kwargs.items()},
        )

    def _wrapped(self, name: str | None, value: Any) -> Any:
        if name not in self.names:
            return value
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"train_step: {name!r} is in static_argnames, so it must be hashable, but it is a "
                f"{type(value).__name__}. Pass a tuple or a frozen dataclass, or leave it out."
            ) from None
        return Static(value)


@contextlib.contextmanager
def explaining_ties(given: Callable[[], tuple[PyTree, PyTree]], advice: str) -> Iterator[None]:
    """Says so if a step fails because the parameters, or the batch too, hold an array twice."""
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
                    "cannot be donated twice. A step would also train them apart.\n"
                    f"  To tie them, {advice}. To train them apart, give one a jnp.copy."
                ) from None
        for leaf in (x for x in jax.tree.leaves(batch) if id(x) in first):
            raise ValueError(
                f"train_step: the batch holds the array of {quote(first[id(leaf)])}, which the "
                "step donates.\n  Give the batch a copy, from jax.tree.map(jnp.copy, ...)."
            ) from None
        raise
