"""``MaskedNode``: optax's placeholder for a leaf that belongs to another optimizer."""

import collections
from typing import Any

from gradtx.interop.frameworks import is_masked, loaded


class _SharedWithOptax(type):
    """Makes ``MaskedNode()`` return optax's class if optax is imported.

    Trees with placeholders of two classes would have different structures.
    """

    def __call__(cls) -> Any:
        optax_class = loaded("optax", "MaskedNode")
        return optax_class[0]() if optax_class else super().__call__()

    def __instancecheck__(cls, instance: object) -> bool:
        return is_masked(instance)


class MaskedNode(collections.namedtuple("MaskedNode", ()), metaclass=_SharedWithOptax):
    """The placeholder for a leaf that ``masked`` or ``partition`` hides from a transformation.

    You meet it only in a transformation written as an ``(init, update)`` pair, where it replaces
    the hidden leaves of the parameters, the gradients and the state. It is an empty pytree, so
    ``jax.tree.map`` skips it. It is interchangeable with ``optax.MaskedNode``.

    Examples:
        >>> import jax, gradtx
        >>> def update(grads, state, params):
        ...     print(grads["bias"])
        ...     return jax.tree.map(lambda g: -g, grads), state
        >>> negate = gradtx.GradientTransformation(gradtx.init_empty_state, update)
        >>> tx, grads = gradtx.masked(negate, "kernel"), {"kernel": 1.0, "bias": 1.0}
        >>> updates, _ = tx.update(grads, tx.init(grads))
        MaskedNode()
        >>> print(updates["kernel"], updates["bias"])
        -1.0 1.0
    """

    __slots__ = ()
