"""What a rule's arithmetic is given, and what the engine asks of it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

from jax import Array

from gradtx.core.spec.slots import Arrays
from gradtx.paths import Path


@dataclasses.dataclass(frozen=True)
class Step:
    """What a ``Rule`` may read besides its gradient and its slots.

    Attributes:
        count: The steps that this leaf has taken, this one included, as a float. A ``None``
            gradient does not count. A rule with no slots gets the whole tree's count.
        path: The leaf's keys. A rule that reads them is traced for each leaf, and runs on XLA.
        shared: The numbers that the rule keeps for the whole tree.
        as_stored: ``as_stored(name, value)`` returns ``value``. No rule needs it: the engine
            computes every update from the slots as bfloat16 will hold them.
    """

    count: Array
    path: Path
    shared: Arrays
    _param: Callable[[], Array]
    as_stored: Callable[[str, Array], Array] = lambda name, value: value

    @property
    def param(self) -> Array:
        """The parameter, in the gradient's shape and dtype. An error if ``update`` got none."""
        return self._param()


class Arithmetic(Protocol):
    """The methods of a ``Rule`` that the step of a leaf calls."""

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]: ...

    def idle_step(self, factors: Arrays, step: Step) -> tuple[Arrays, Arrays]: ...

    def idle_end(self, slots: Arrays, factors: Arrays, sums: Arrays) -> tuple[Any, Arrays]: ...
