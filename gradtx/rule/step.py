"""What ``Rule.apply`` is told about a step, and the methods of a rule that the engine calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Protocol

from jax import Array

from gradtx.base.aliases import ArrayLike
from gradtx.base.paths import Path
from gradtx.rule.slots import Arrays


@dataclasses.dataclass(frozen=True)
class Step:
    """What ``Rule.apply`` may read besides the gradient and the slots. gradtx builds it.

    Attributes:
        count: The number of steps that this leaf has taken, including this one, as a float. A step
            with a ``None`` gradient does not count. A rule with no slots, or with ``global_step``,
            gets the count of the whole tree.
        path: The leaf's keys in the pytree, as a tuple of strings. A rule that reads it is traced
            separately for each leaf, and runs on XLA.
        shared: The values that ``Rule.next_shared`` returned for this step.
        _param: Internal. Read the parameter from the property ``param``.
        split_over: Inside ``shard_map``, the mesh axes over which the leaf is split. ``apply`` then
            gets one shard, and must finish any reduction with ``lax.psum`` over them.

    Examples:
        Add a weight decay that fades as ``1 / count``.

        >>> import gradtx
        >>> class FadingDecay(gradtx.Rule):
        ...     def apply(self, grad, slots, step):
        ...         return grad + step.param / step.count, slots
        >>> tx, w = FadingDecay(), 4.0
        >>> first, state = tx.update(0.0, tx.init(w), w)
        >>> print(first, tx.update(0.0, state, w)[0])
        4.0 2.0
    """

    count: Array
    path: Path
    shared: Arrays
    _param: Callable[[], Array]
    split_over: tuple[Hashable, ...] = ()

    @property
    def param(self) -> Array:
        """The parameter, or the same rows of it, in the gradient's shape and dtype.

        Reading it raises a ``ValueError`` if ``update`` was called without ``params``.
        """
        return self._param()


class Arithmetic(Protocol):
    """The members of a ``Rule`` that the engine uses to step one leaf."""

    @property
    def global_step(self) -> bool: ...

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]: ...

    def idle_step(self, factors: Arrays, step: Step) -> tuple[Arrays, Arrays]: ...

    def idle_end(
        self, slots: Arrays, factors: Arrays, sums: Arrays
    ) -> tuple[ArrayLike, Arrays]: ...
