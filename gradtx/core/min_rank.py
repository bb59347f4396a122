"""A selector by rank."""

from gradtx import dtypes
from gradtx.aliases import PyTree
from gradtx.core.spec.fields import whole_number
from gradtx.core.spec.value import Value
from gradtx.paths import Leaves


class min_rank(Value):
    """Selects the leaves with at least ``rank`` axes. Unlike a lambda, it can be saved in a config.

    ``min_rank(2)`` leaves out biases and the scales of norms, which usually get no weight decay.
    Where layers are stacked along a first axis, those have two axes, so use ``min_rank(3)``.

    >>> import jax.numpy as jnp
    >>> min_rank(2)({"kernel": jnp.ones((3, 2)), "bias": jnp.ones(2)})
    {'bias': False, 'kernel': True}
    """

    rank: int = whole_number(at_least=0)

    def __call__(self, params: PyTree) -> PyTree:
        leaves = Leaves(params)
        ranks = {path: len(dtypes.shape_of(x)) for path, x in leaves.items() if x is not None}
        return leaves.rebuild({path: n >= self.rank for path, n in ranks.items()}, unboxed=ranks)
