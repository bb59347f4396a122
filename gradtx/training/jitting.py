"""A ``jit`` whose results keep the shardings of its first arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from gradtx.base import meshes
from gradtx.base.jax_internals import Tracer


class ShardingKeepingJit:
    """Jits ``fn(*kept, ...) -> (*kept, other)``, and may donate the ``kept`` first arguments.

    On Auto mesh axes the compiler may choose new shardings for the outputs, and a trace cannot see
    the inputs' shardings. So each combination of input shardings gets its own ``jit``, with
    matching ``out_shardings``.
    """

    def __init__(self, fn: Callable[..., Any], *, kept: int, donates: bool) -> None:
        self._jit = functools.partial(jax.jit, fn, donate_argnums=range(kept if donates else 0))
        self._kept, self.default = kept, self._jit()
        self._by_sharding: dict[Any, Any] = {}

    def __call__(self, *args: Any) -> Any:
        return self.jitted_for(args)(*args)

    def jitted_for(self, args: Sequence[Any]) -> Any:
        leaves, structure = jax.tree.flatten(tuple(args[: self._kept]))
        first = leaves[0] if leaves else None
        if isinstance(first, Tracer) or not meshes.known_sharding(first):
            return self.default
        key = structure, tuple(map(meshes.known_sharding, leaves))
        if key not in self._by_sharding:
            shardings = (*jax.tree.unflatten(structure, key[1]), None)
            self._by_sharding[key] = self._jit(out_shardings=shardings)
        return self._by_sharding[key]
